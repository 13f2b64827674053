"""What the plan gives models at 4 bits on the modelled Macs of tests/mac.py, on any machine.

    python scripts/mac_table.py qwen3.6-35b-a3b path/to/config.json

For each, it prints the size, the smallest budget, and the share of the experts that are in memory
at the start of a chat.
"""

import json
import sys
from pathlib import Path

from mlx_expert_pager.measure.shapes import SHAPES
from mlx_expert_pager.options import Options
from mlx_expert_pager.sizes import spell_up
from shard_tools.report import size

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mac

MACS = [(8, "5GB"), (16, "8GB"), (16, "10GB"), (24, "16GB")]  # GiB of memory, and a budget.


def main() -> None:
    print("model", "size", "smallest budget", *(budget for _, budget in MACS), sep=" | ")
    for name in sys.argv[1:]:
        model = mac.true_shape(SHAPES.get(name) or json.loads(Path(name).read_text()))
        ledgers = [mac.ledger(mac.Mac(ram), model, Options(budget)) for ram, budget in MACS]
        shares = [f"{x.plan.fraction(x.slots()):.1%}" if x.plan.fits else "no" for x in ledgers]
        nbytes = size(model[0].trunk_bytes + model[0].expert_bytes)
        least = spell_up(ledgers[0].smallest_budget)
        print(Path(name).name.removesuffix(".json"), nbytes, least, *shares, sep=" | ")


if __name__ == "__main__":
    main()
