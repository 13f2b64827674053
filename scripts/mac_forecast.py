"""The forecast for each Mac, as `mep plan` would make it there. It runs on any machine.

    python scripts/mac_forecast.py qwen3.6-35b-a3b CONFIG.json ...

Each model has its true shape at 4 bits, and is planned on the model of macOS in tests/mac.py.
"""

import argparse
import json
import sys
from pathlib import Path

from mlx_expert_pager.measure import forecast, shapes
from mlx_expert_pager.options import Options
from mlx_expert_pager.sizes import parse_size, spell_up
from shard_tools.report import size

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mac

BUDGETS = {8: "5GB", 16: "10GB", 24: "16GB"}  # By the Mac's memory.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="built-in shapes, or config files")
    parser.add_argument("--read-rate", type=parse_size, default="2.8GB", help="of the SSD")
    parser.add_argument("--weight-rate", type=parse_size, default="90GB", help="of the GPU")
    args = parser.parse_args()
    print("| model | on disk | smallest budget |", *(f"{m} GB ({b}) |" for m, b in BUDGETS.items()))
    print("|---" * (3 + len(BUDGETS)) + "|")
    for name in args.models:
        config = shapes.SHAPES.get(name) or json.loads(Path(name).read_text())
        model, cells = mac.true_shape(config), []
        for memory, budget in BUDGETS.items():
            ledger = mac.ledger(mac.Mac(memory), model, Options(budget))
            r = forecast.outlook(ledger, args.weight_rate, args.read_rate)
            cells.append(
                f"{r['resident_fraction']:.0%}, {size(r['forecast_bytes_read_per_token'])}: "
                f"{r['forecast_tps']:.1f} or {r['forecast_biased_tps']:.1f} |"
            )
        total, least = model[0].trunk_bytes + model[0].expert_bytes, ledger.smallest_budget
        print(f"| {name.removesuffix('.json').rpartition('/')[2]} |", end=" ")
        print(f"{size(total)} | {spell_up(least)} |", *cells, flush=True)


if __name__ == "__main__":
    main()
