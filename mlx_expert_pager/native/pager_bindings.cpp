// The pager's core as Python sees it: `Core` and `Table` in paging/slots/core.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gate.h"
#ifdef MEP_CUDA
#include "cuda/relay.h"
#endif

namespace mep::cuda {
class Relay;
}

namespace nb = nanobind;
using namespace mep::pager;

namespace {

using Score = nb::ndarray<double, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Weights = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

Scores scores_of(const Score& score, std::size_t experts, const Weights& prior,
                 const Weights& affinity) {
  const std::size_t keys = score.size() - 1;
  if (affinity.is_valid() && (prior.size() != keys || affinity.size() != keys * experts)) {
    throw std::invalid_argument("The policy's arrays differ in their number of experts.");
  }
  return {{score.data(), score.size()}, experts, prior.data(), affinity.data()};
}

// Python's objects stay out of the core, which MLX's thread may be the last to hold.
struct BoundCore {
  BoundCore(bool bypass_cache, int readers, const Score& score, int experts, const Weights& prior,
            const Weights& affinity)
      : arrays(score, prior, affinity),
        core(std::make_shared<Core>(bypass_cache, readers,
                                    scores_of(score, experts, prior, affinity))) {}
  BoundCore(const BoundCore&) = delete;
  BoundCore& operator=(const BoundCore&) = delete;

  // A forked child has none of the threads, and would wait for them for ever. So it leaks it all.
  // NOLINTBEGIN(*-at-new, *Leaks)
  ~BoundCore() {
    if (getpid() == process) return;
    std::ignore = new std::pair(std::move(core), std::move(relay));
    pinned.release();
  }
  // NOLINTEND(*-at-new, *Leaks)

  void close() {
    if (getpid() != process) return;
    relay.reset();
    core->queue.close();
    core->files.close();
  }

  pid_t process = getpid();
  nb::object pinned;  // What `use_device` was given. It must outlive the threads.
  std::tuple<Score, Weights, Weights> arrays;
  mep::SharedCore core;
  std::shared_ptr<mep::cuda::Relay> relay;
};

using BoundScoreUpdate = std::tuple<double, std::vector<double>>;

ScoreUpdate update_of(BoundScoreUpdate update) {
  auto& [decay, gains] = update;
  return {decay, std::move(gains)};
}

#ifdef MEP_CUDA
template <class Pointer>
Pointer at(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python gives addresses as numbers.
  return reinterpret_cast<Pointer>(address);
}

void use_device(BoundCore& self, std::array<std::uintptr_t, 4> calls,
                const std::vector<std::array<std::uintptr_t, 2>>& places, std::uintptr_t address,
                double latency, nb::object owners) {
  using namespace mep::cuda;
  const Driver driver{at<void*>(calls[0]), at<decltype(Driver::set_context)>(calls[1]),
                      at<decltype(Driver::copy)>(calls[2]),
                      at<decltype(Driver::synchronize)>(calls[3])};
  Buffers buffers;
  for (const auto& [data, stream] : places) buffers[at<std::uint8_t*>(data)] = at<void*>(stream);
  if (const auto readers = self.core->queue.readers();
      buffers.size() < readers || readers > kMaxCopies) {
    throw std::invalid_argument("Each reader needs a buffer, and a place for its copy.");
  }
  Channel& channel = *at<Channel*>(address);
  self.pinned = std::move(owners);
  const auto staging = std::make_shared<mep::cuda::Staging>(driver, std::move(buffers), channel);
  self.core->queue.stage(staging);
  self.relay = std::make_shared<Relay>(*self.core, *staging, channel, latency);
}

void bind_cuda(nb::module_& module, nb::class_<BoundCore>& core) {
  module.attr("CHANNEL_BYTES") = sizeof(mep::cuda::Channel);
  module.attr("GATE_BLOCKS") = mep::cuda::kBlocks;
  core.def("use_device", &use_device)
      .def(
          "expect",
          [](const BoundCore& self, int layer, BoundScoreUpdate update, std::size_t uses,
             std::size_t guesses, Named named) {
            return self.relay->expect(layer, update_of(std::move(update)), uses, guesses,
                                      std::move(named));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
          nb::call_guard<nb::gil_scoped_release>());
}

bool kernel_gave_up(const BoundCore& self, bool finish) {
  return self.relay && (finish ? self.relay->finish() : self.relay->gave_up());
}
#else
void bind_cuda(nb::module_& /*module*/, nb::class_<BoundCore>& /*core*/) {}
bool kernel_gave_up(const BoundCore& /*self*/, bool /*finish*/) { return false; }
#endif

template <bool kFinish>
Report report(const BoundCore& self) {
  const bool gave_up = kernel_gave_up(self, kFinish);
  auto [failure, asked] = kFinish ? self.core->finish() : self.core->collect();
  return {gave_up && failure == Failure::kNone ? Failure::kSlow : failure, std::move(asked)};
}

// Calls `fetch(key, views)` for each demand that fails, until the core is closed. It gives true if
// it has filled the views.
void serve_fetches(const BoundCore& self, const nb::callable& fetch) {
  ReadQueue& queue = self.core->queue;
  const auto next = [&] {
    const nb::gil_scoped_release released;
    return queue.next_fetch();
  };
  while (Read* read = next()) {
    queue.fetched(*read, attempt([&] {
      nb::list views;
      for (const auto& view : read->views) {
        auto* data = reinterpret_cast<char*>(view.data());
        views.append(nb::steal(PyMemoryView_FromMemory(data, std::ssize(view), PyBUF_WRITE)));
      }
      return nb::cast<bool>(fetch(read->blob, views));
    }));
  }
}

struct BoundTable {
  nb::object owner;  // Its BoundCore.
  std::shared_ptr<Table> table;
  nb::callable load;  // Fills a slot whose read failed, or raises. It holds the slots' memory.
};

// Gives `work` a short deadline, without the GIL, until it is true. Ctrl-C is heard in between.
template <class Work>
void patiently(const Work& work) {
  const auto briefly = [&] {
    const nb::gil_scoped_release released;
    return work(after(Clock::now(), 0.05));
  };
  while (!briefly()) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

void wait(const BoundTable& self, const Numbers& slots) {
  for (Table& table = *self.table;;) {
    int slot = kEmpty;
    patiently([&](Time until) {
      slot = table.wait(slots, until);
      return slot == kEmpty || table.has_failed(slot);
    });
    if (slot == kEmpty) return;
    self.load(table.key_in()[slot], slot);
    table.settle(slot);
  }
}

template <class Result, class... Args>
auto of_table(Result (Table::*method)(Args...)) {
  return [method](const BoundTable& self, Args... args) {
    return (*self.table.*method)(std::forward<Args>(args)...);
  };
}

template <class Result, class... Args>
auto of_table(Result (Table::*method)(Args...) const) {
  return [method](const BoundTable& self, Args... args) {
    return (*self.table.*method)(std::forward<Args>(args)...);
  };
}

auto prioritised(int (Table::*method)(const Numbers&, Priority)) {
  return [method](const BoundTable& self, const Numbers& keys, int priority) {
    return (*self.table.*method)(keys, static_cast<Priority>(priority));
  };
}

auto patient(bool (Table::*method)(Time)) {
  return [method](const BoundTable& self) {
    patiently([&](Time until) { return (*self.table.*method)(until); });
  };
}

void bind_table(nb::module_& module) {
  nb::class_<BoundTable>(module, "Table")
      .def_prop_ro("reading", of_table(&Table::reading))
      .def_prop_ro("unwritten", of_table(&Table::unwritten))
      .def_prop_ro("mean_read_seconds", of_table(&Table::mean_read_seconds))
      .def("key_in",
           [](const BoundTable& self) {
             const Numbers keys = self.table->snapshot();
             return nb::ndarray<nb::numpy, const int>(keys.data(), {keys.size()}).cast();
           })
      .def("holds", of_table(&Table::holds))
      .def("slots_of", of_table(&Table::slots_of))
      .def("unpin", of_table(&Table::unpin))
      .def("find_misses", of_table(&Table::find_misses))
      .def("demand", prioritised(&Table::demand))
      .def("prefetch", prioritised(&Table::prefetch))
      .def("arrival", of_table(&Table::arrival))
      .def("wait", &wait)
      .def("make_room", patient(&Table::make_room))
      .def("collect_reads", of_table(&Table::collect_reads))
      .def("rebuild", patient(&Table::rebuild))
      .def("consistent", of_table(&Table::consistent));
}

// For the tests of what no read can show.
void bind_parts(nb::module_& module) {
  module.def("checksum", [](const std::vector<nb::ndarray<std::uint8_t, nb::c_contig>>& parts) {
    Views views;
    for (const auto& part : parts) views.emplace_back(part.data(), part.size());
    return checksum(views);
  });
  nb::class_<Traffic>(module, "Traffic")
      .def(nb::init())
      .def("enter",
           [](Traffic& self, Bytes size, double now) { self.enter(size, 1, after({}, now)); })
      .def("leave",
           [](Traffic& self, bool failed, double now) { self.leave(failed, after({}, now)); })
      .def_prop_ro("parallel", &Traffic::parallel);
}

}  // namespace

void bind_pager(nb::module_& module) {
  using Self = const BoundCore&;
  using Array = const mep::mx::array&;
  bind_table(module);
  bind_parts(module);
  nb::enum_<Failure>(module, "Failure")
      .value("NONE", Failure::kNone)
      .value("SLOW", Failure::kSlow)
      .value("UNREADABLE", Failure::kUnreadable);
  nb::class_<BoundCore> core(module, "Core");
  bind_cuda(module, core);
  // With `noconvert`, an array of another type is refused. A copy would never see Python's changes.
  core.def(nb::init<bool, int, const Score&, int, const Weights&, const Weights&>(),
           nb::arg("bypass_cache"), nb::arg("readers"), nb::arg("score").noconvert(),
           nb::arg("experts"), nb::arg("prior").noconvert() = nb::none(),
           nb::arg("affinity").noconvert() = nb::none())
      .def(
          "add_file",
          [](Self self, const nb::bytes& path, std::optional<Stamp> stamp, std::string samples) {
            return self.core->files.add_file(path.c_str(), stamp, std::move(samples));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("add_blob",
           [](Self self, int number, std::vector<Extent> extents, std::string sum, bool fetched) {
             self.core->files.add_blob(number, std::move(extents), std::move(sum), fetched);
           })
      .def("add_table",
           [](Self self, Numbers members, std::vector<Stack> stacks, const Numbers& contents,
              nb::callable load) {
             auto table = self.core->add_table(std::move(members), std::move(stacks), contents);
             return BoundTable{nb::find(self), std::move(table), std::move(load)};
           })
      .def("expect_fetchers", [](Self self) { self.core->queue.expect_fetchers(); })
      .def("serve_fetches", &serve_fetches)
      .def("take_used", [](Self self) { return self.core->files.take_used(); })
      .def("throttle",
           [](Self self, double rate, double latency) { self.core->queue.throttle(rate, latency); })
      .def_prop_ro("parallel", [](Self self) { return self.core->queue.parallel(); })
      .def_prop_ro("longest_read_seconds",
                   [](Self self) { return self.core->queue.longest_read_seconds(); })
      .def_prop_ro("bytes_read", [](Self self) { return self.core->queue.bytes_read(); })
      .def_prop_ro("counters",
                   [](Self self) {
                     const Counters& c = self.core->counters;
                     return std::tuple(c.hits.load(), c.misses.load(), c.foreseen.load(),
                                       c.prefetched.load(),
                                       1e-9 * static_cast<double>(c.read_nanoseconds));
                   })
      .def(
          "gate",
          [](Self self, mep::mx::Stream stream, int layer, BoundScoreUpdate update, Array ids,
             const mep::Maybe& guess, Named named, const std::vector<mep::mx::array>& after) {
            return mep::gate(self.core, stream, layer, update_of(std::move(update)), ids, guess,
                             std::move(named), after);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("rows",
           [](Self self, mep::mx::Stream stream, Array ids, const Numbers& blobs,
              const Numbers& sizes) { return mep::rows(self.core, stream, ids, blobs, sizes); })
      .def("collect", &report<false>)
      .def("finish", &report<true>, nb::call_guard<nb::gil_scoped_release>())
      .def("close", &BoundCore::close, nb::call_guard<nb::gil_scoped_release>());
}
