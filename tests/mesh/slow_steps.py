"""`python slow_steps.py FILE ...` is `baton ...`, but a worker's next step that computes lasts for
the seconds that FILE holds. The file goes when that step begins."""

import sys
import time
from pathlib import Path

from baton_cli.main import main
from baton_engine.ranks.rank import Rank

if __name__ == "__main__":
    order, lead = Path(sys.argv.pop(1)), Rank.lead

    def lead_slowly(rank, plan):
        if getattr(plan, "computes", False) and order.exists():
            seconds = float(order.read_text())
            order.unlink()
            time.sleep(seconds)
        return lead(rank, plan)

    Rank.lead = lead_slowly
    main()
