"""What is asked, and how a reply is marked."""

from baton_cli.evaluation.tasks.base import EvalTask
from baton_cli.evaluation.tasks.gsm8k import Gsm8k
from baton_cli.evaluation.tasks.mmlu_pro import MmluPro
from baton_cli.evaluation.tasks.recall import Recall
from baton_cli.evaluation.tasks.tool_calls import ToolCalls

TASKS: dict[str, EvalTask] = {
    "gsm8k": Gsm8k(),
    "mmlu-pro": MmluPro(),
    "recall": Recall(),
    "tool-calls": ToolCalls(),
}
