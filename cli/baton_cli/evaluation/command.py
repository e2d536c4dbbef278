"""The flags of `baton eval`."""

import asyncio
import time
from pathlib import Path
from typing import Annotated

import typer

from baton_cli.client import options
from baton_core.errors import StartupError
from baton_core.settings import flag


def evaluate(
    task: Annotated[
        str | None, typer.Argument(help="gsm8k, mmlu-pro, recall or tool-calls.", metavar="TASK")
    ] = None,
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    model: options.Model = None,
    data: Annotated[
        Path | None, typer.Option(help="JSON Lines, JSON, CSV or Parquet. Default: from the hub.")
    ] = None,
    subject: Annotated[
        list[str] | None, typer.Option(help="Of MMLU-Pro; may be repeated. Default: all.")
    ] = None,
    offset: Annotated[int, typer.Option(min=0, help="Questions to skip, in each subject.")] = 0,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="Questions to ask, in each subject. Default: all, or 100 made up."
        ),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=0, help="Solved examples before a question. Default: 5.")
    ] = None,
    shots_data: Annotated[
        Path | None, typer.Option(help="The examples. Default: the hub's, or the first of --data.")
    ] = None,
    lines: Annotated[
        int | None, typer.Option(min=1, max=500_000, help="Of recall's table. Default: 1000.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of generated questions. Default: 0.")] = None,
    api: Annotated[
        options.Api | None, typer.Option(help="Default: completions for gsm8k, and otherwise chat.")
    ] = None,
    thinking: options.Thinking = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: the task's, or 32768 with --thinking.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    stop: Annotated[
        list[str] | None,
        typer.Option(help="May be repeated; '' for none. Default: 'Question:' in completions."),
    ] = None,
    extra_body: options.ExtraBody = "{}",
    concurrency: Annotated[int, typer.Option(min=1, help="Questions at once.")] = 32,
    output: Annotated[
        Path | None, typer.Option(help="Where samples go, and the run to resume if it exists.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="FILE FILE", help="Compare two saved runs, and ask nothing."),
    ] = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    as_json: options.AsJson = False,
) -> None:
    """Score a server on a task, and say why answers were lost."""
    from baton_cli.client.server import Server
    from baton_cli.client.terminal import note, show
    from baton_cli.evaluation.comparison import Comparison
    from baton_cli.evaluation.evaluator import Evaluator, RequestOptions
    from baton_cli.evaluation.report import EvalReport
    from baton_cli.evaluation.samples import Run
    from baton_cli.evaluation.tasks import TASKS
    from baton_cli.evaluation.tasks.base import Selection

    if compare and not task:
        comparison = Comparison.of(*map(Run.load, compare))
        show(comparison.as_json(indent=2) if as_json else str(comparison))
        return
    name = (task or "").lower().replace("_", "-")
    if compare or name not in TASKS:
        raise StartupError(f"give either a task ({', '.join(TASKS)}) or --compare FILE FILE")
    selection = Selection(offset, limit, data, shots, shots_data, subject or None, lines, seed)
    for field, value in vars(selection).items():
        if value is not None and field not in {"offset", "limit", *TASKS[name].flags}:
            raise StartupError(f"{flag(field)} does not apply to {name}")
    request_options = RequestOptions(
        api, thinking, max_tokens, temperature, stop, options.extra_fields(extra_body)
    )
    path = output or Path(f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.jsonl")

    async def run_task() -> EvalReport:
        async with Server(url, api_key, model, timeout) as server:
            evaluator = Evaluator(server, name, request_options)
            questions = await asyncio.to_thread(TASKS[name].questions, selection)
            run = evaluator.open_run(path, questions)
            try:
                await evaluator.complete(run, questions, concurrency)
            except BaseException:
                note(f"To resume, run the same command with --output {path}")
                raise
        return EvalReport.of(run, [run.samples[question.id] for question in questions])

    report = asyncio.run(run_task())
    show(report.as_json(indent=2) if as_json else str(report))
    raise typer.Exit(1 if any(loss.cause == "failed" for loss in report.losses) else 0)
