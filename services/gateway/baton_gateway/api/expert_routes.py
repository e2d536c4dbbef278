"""SGLang's routes for recording the experts' tokens."""

from fastapi import FastAPI, Response

from baton_gateway.api.route_handler import json_response
from baton_gateway.expert_records import ExpertRecords, Method


def add_expert_routes(app: FastAPI, records: ExpertRecords) -> None:
    async def control(method: Method) -> Response:
        answers = await records.call_all(method)
        return json_response({"workers": answers.workers, "warnings": answers.warnings})

    async def start() -> Response:
        return await control("StartRecord")

    async def stop() -> Response:
        return await control("StopRecord")

    async def dump() -> Response:
        return Response(await records.dump(), media_type="application/json")

    for action, summary in [
        (start, "Clear the workers' counts of their experts' tokens, and record anew."),
        (stop, "Stop adding to the record."),
        (dump, "The record, as the file that --init-expert-location reads."),
    ]:
        path = f"/{action.__name__}_expert_distribution_record"
        app.get(path, summary=summary)(action)
        app.post(path, summary=summary)(action)
