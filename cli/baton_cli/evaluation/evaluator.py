"""Puts a task's questions to a server, and marks the replies."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from baton_cli.client.options import thinking_fields
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Server, ServerError
from baton_cli.client.terminal import note, progress
from baton_cli.evaluation.samples import Header, Outcome, Run, Sample
from baton_cli.evaluation.tasks import TASKS
from baton_cli.evaluation.tasks.base import Answer, Question
from baton_core.errors import StartupError
from baton_core.tasks import all_of

_THINKING_TOKENS = 32_768
_NEXT_QUESTION = "Question:"  # a text completion would go on to make one up


@dataclass(frozen=True)
class RequestOptions:
    """How the questions are asked. None leaves a choice to the task."""

    api: str | None
    thinking: bool | None
    max_tokens: int | None
    temperature: float
    stop: list[str] | None
    extra_body: Json


class Evaluator:
    def __init__(self, server: Server, task_name: str, request_options: RequestOptions) -> None:
        self._server = server
        self._task_name = task_name
        self._task = TASKS[task_name]
        self._api = request_options.api or (
            self._task.apis[0] if request_options.thinking is None else "chat"
        )
        if self._api not in self._task.apis:
            raise StartupError(f"{task_name} cannot be asked through --api {self._api}")
        if self._api != "chat" and request_options.thinking:
            raise StartupError("--thinking needs --api chat")
        limit = _THINKING_TOKENS if request_options.thinking else self._task.max_tokens
        if server.context_length:
            limit = min(limit, server.context_length // 2)
        stops = request_options.stop or ([] if self._api == "chat" else [_NEXT_QUESTION])
        self._fields: Json = {
            "max_tokens": request_options.max_tokens or limit,
            "temperature": request_options.temperature,
            **({"stop": list(filter(None, stops))} if any(stops) else {}),
            **thinking_fields(request_options.thinking if self._api == "chat" else None),
            **request_options.extra_body,
        }

    def open_run(self, path: Path, questions: list[Question]) -> Run:
        first = questions[0]
        settings = {"model": self._server.model, "api": self._api, "shots": len(first.examples)}
        header = Header(
            task=self._task_name,
            url=self._server.url,
            settings=settings | self._fields,
            first_request=self._request(first),
            names_stop_strings=self._server.names_stop_strings,
        )
        run = Run.start_or_resume(path, header)
        for question in questions:
            saved = run.samples.get(question.id)
            if saved and saved.request_digest != self._digest(question):
                raise StartupError(
                    f"{path} holds a run with other questions or examples; give another --output"
                )
        return run

    async def complete(self, run: Run, questions: list[Question], concurrency: int) -> None:
        """Ask what the run has no answer to, which includes the requests that failed."""
        answered = {key for key, sample in run.samples.items() if sample.outcome != "failed"}
        missing = [question for question in questions if question.id not in answered]
        if done := len(questions) - len(missing):
            note(f"Resuming {run.path}, which has {done} of the {len(questions)} answers.")
        queue = iter(missing)
        with run.recording() as record, progress(self._task_name, len(questions), done) as advance:

            async def work() -> None:
                for question in queue:
                    record(await self._ask(question))
                    advance()

            await all_of(work() for _ in range(min(concurrency, len(missing))))

    def _request(self, question: Question) -> Json:
        if self._api != "chat":
            return {"prompt": question.as_prompt(), **self._fields}
        tools = {"tools": list(question.tools)} if question.tools else {}
        return {"messages": question.as_messages(), **tools, **self._fields}

    def _digest(self, question: Question) -> str:
        content = json.dumps([self._request(question), question.expected], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    async def _ask(self, question: Question) -> Sample:
        asked: Json = {
            "id": question.id,
            "group": question.group,
            "question": question.text,
            "expected": question.expected,
            "request_digest": self._digest(question),
        }
        try:
            # Streamed, so that no proxy takes a long answer for a dead connection.
            reply = await self._server.generate({"stream": True, **self._request(question)})
        except ServerError as error:
            return Sample(**asked, outcome="failed", error=str(error))
        lm_eval_answer = self._task.lm_eval_answer(reply)
        reply.split_off_reasoning()
        answer = self._task.answer(reply)
        return Sample(
            **asked,
            outcome=outcome_of(reply, answer, question.expected),
            answer=answer.value if answer else None,
            lm_eval_answer=lm_eval_answer,
            finish_reason=reply.finish_reason,
            stop_string=reply.stop_string,
            prompt_tokens=reply.prompt_tokens,
            output_tokens=reply.length,
            reasoning=reply.reasoning,
            text=reply.text,
            calls=[asdict(call) for call in reply.calls],
        )


def outcome_of(reply: Reply, answer: Answer | None, expected: str) -> Outcome:
    """A cut is blamed only if it came before the model had given its answer."""
    if answer and answer.value == expected:
        return "correct"
    if answer and answer.stated:
        return "wrong"
    if reply.finish_reason == "length":
        return "token_limit"
    if reply.stop_string and not _had_finished(reply, answer):
        return "stop_string"
    return "wrong" if answer else "no_answer"


def _had_finished(reply: Reply, answer: Answer | None) -> bool:
    """The model had ended its answer as the examples do, or had left the answer's line blank."""
    if answer:
        return reply.text.endswith("\n\n")
    return reply.text.isspace() and "\n" in reply.text and not reply.reasoning
