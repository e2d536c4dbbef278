"""The gRPC service through which gateways start, stop and fetch the record of the experts."""

import grpc

from baton_core.rpc import Context
from baton_engine.balance.recorder import ExpertRecorder
from baton_proto.v1 import experts_pb2_grpc
from baton_proto.v1.experts_pb2 import ExpertRecord, LayerCounts, RecordRequest


class ExpertsServicer(experts_pb2_grpc.ExpertsServicer):
    def __init__(self, recorder: ExpertRecorder) -> None:
        self._recorder = recorder

    def add_to(self, server: grpc.aio.Server) -> None:
        experts_pb2_grpc.add_ExpertsServicer_to_server(self, server)

    async def StartRecord(self, request: RecordRequest, context: Context) -> ExpertRecord:
        await self._refuse_unless_counting(context)
        await self._recorder.start()
        return ExpertRecord()

    async def StopRecord(self, request: RecordRequest, context: Context) -> ExpertRecord:
        await self._refuse_unless_counting(context)
        await self._recorder.stop()
        return ExpertRecord()

    async def DumpRecord(self, request: RecordRequest, context: Context) -> ExpertRecord:
        await self._refuse_unless_counting(context)
        tokens = await self._recorder.dump()
        return ExpertRecord(layers=[LayerCounts(tokens=row) for row in tokens.tolist()])

    async def _refuse_unless_counting(self, context: Context) -> None:
        if not self._recorder.has_experts:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its model has no experts")
        if not self._recorder.is_counting:
            cause = "it was started without --expert-distribution-recorder-mode stat"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, cause)
