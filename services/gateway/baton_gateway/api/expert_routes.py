"""SGLang's routes for recording the experts' tokens."""

from fastapi import Depends, FastAPI, Request, Response

from baton_gateway.api.route_handler import json_response
from baton_gateway.expert_records import ExpertRecords, Method
from baton_gateway.gateway import Gateway


def add_expert_routes(app: FastAPI, gateway: Gateway) -> None:
    records = ExpertRecords(gateway.settings, gateway.router)

    async def check_key(request: Request) -> None:
        gateway.keys.check_admin(request["tenant"])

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
        for add_route in app.get, app.post:
            add_route(path, summary=summary, dependencies=[Depends(check_key)])(action)
