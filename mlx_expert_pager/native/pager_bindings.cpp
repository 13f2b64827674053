// The pager's core as Python sees it: `Core` and `Table` in paging/slots/core.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cuda/relay.h"
#include "gate.h"

namespace nb = nanobind;
using namespace mep::pager;

namespace {

using Worth = nb::ndarray<double, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Python's objects stay out of the core, which MLX's thread may be the last to hold.
struct BoundCore {
  nb::object pinned;  // What `use_device` was given. It goes last.
  mep::SharedCore core;
  Worth worth;
  std::unique_ptr<mep::cuda::Relay> relay;
};

using BoundCredit = std::tuple<double, double, std::vector<double>>;

Credit credit_of(BoundCredit credit) {
  auto& [passed, kept, gains] = credit;
  return {passed, kept, std::move(gains)};
}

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
  std::vector<Buffer> buffers;
  buffers.reserve(places.size());
  for (const auto& [data, stream] : places) {
    buffers.push_back({at<std::uint8_t*>(data), at<void*>(stream)});
  }
  Channel& channel = *at<Channel*>(address);
  self.pinned = std::move(owners);
  Staging& staging = self.core->queue.stage(driver, std::move(buffers), channel);
  self.relay = std::make_unique<Relay>(*self.core, staging, channel, latency);
}

std::pair<Failure, std::vector<Numbers>> finish(const BoundCore& self) {
  const bool gave_up = self.relay && self.relay->finish();
  auto [failure, asked] = self.core->finish();
  return {gave_up && failure == Failure::kNone ? Failure::kSlow : failure, std::move(asked)};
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
             const Numbers& keys = self.table->key_in();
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

}  // namespace

void bind_pager(nb::module_& module) {
  using Self = const BoundCore&;
  using Array = const mep::mx::array&;
  bind_table(module);
  module.attr("CHANNEL_BYTES") = sizeof(mep::cuda::Channel);
  module.attr("GATE_BLOCKS") = mep::cuda::kBlocks;
  nb::enum_<Failure>(module, "Failure")
      .value("NONE", Failure::kNone)
      .value("SLOW", Failure::kSlow)
      .value("UNREADABLE", Failure::kUnreadable);
  nb::class_<BoundCore>(module, "Core")
      .def("__init__",
           [](BoundCore* self, const std::string& xxhash, bool bypass_cache, int readers,
              const Worth& worth, int experts) {
             const std::span shared(worth.data(), worth.size());
             auto core = std::make_shared<Core>(xxhash, bypass_cache, readers, shared, experts);
             new (self) BoundCore{{}, std::move(core), worth, nullptr};
           })
      .def(
          "add_file",
          [](Self self, const nb::bytes& path, std::optional<Stamp> stamp, std::string samples) {
            return self.core->files.add_file(path.c_str(), stamp, std::move(samples));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("add_blob",
           [](Self self, int number, std::vector<Extent> extents, std::string sum, bool trailer) {
             self.core->files.add_blob(number, std::move(extents), std::move(sum), trailer);
           })
      .def("add_table",
           [](Self self, Numbers members, std::vector<Stack> stacks, const Numbers& contents,
              nb::callable load) {
             auto table = self.core->add_table(std::move(members), std::move(stacks), contents);
             return BoundTable{nb::find(self), std::move(table), std::move(load)};
           })
      .def("throttle",
           [](Self self, double rate, double latency) { self.core->queue.throttle(rate, latency); })
      .def_prop_ro("parallel", [](Self self) { return self.core->queue.parallel(); })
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
          [](Self self, mep::mx::Stream stream, int layer, BoundCredit credit, Array ids,
             const mep::Maybe& guess, Named named, const std::vector<mep::mx::array>& after,
             bool staged) {
            return mep::gate(self.core, stream, layer, credit_of(std::move(credit)), ids, guess,
                             std::move(named), after, staged);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
          nb::arg())
      .def("arrive",
           [](Self self, mep::mx::Stream stream, Array slots, int start, int count, Array after) {
             return mep::arrive(self.core, stream, slots, start, count, after);
           })
      .def("rows",
           [](Self self, mep::mx::Stream stream, Array ids, const Numbers& blobs,
              const Numbers& sizes) { return mep::rows(self.core, stream, ids, blobs, sizes); })
      .def("use_device", &use_device)
      .def(
          "expect",
          [](Self self, int layer, BoundCredit credit, std::size_t uses, std::size_t guesses,
             Named named) {
            return self.relay->expect(layer, credit_of(std::move(credit)), uses, guesses,
                                      std::move(named));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
          nb::call_guard<nb::gil_scoped_release>())
      .def("finish", &finish, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "close",
          [](BoundCore& self) {
            self.relay.reset();
            self.core->queue.close();
            self.core->files.close();
          },
          nb::call_guard<nb::gil_scoped_release>());
}
