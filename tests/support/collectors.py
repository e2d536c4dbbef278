"""OTLP collectors that append what they receive to `exports`. Each gives its endpoint."""

import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from baton_core.network import LOOPBACK
from baton_core.rpc import RpcServer


@asynccontextmanager
async def grpc_collector(exports, tls=None):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        async def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    rpc = RpcServer(LOOPBACK, 0, tls=tls)
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), rpc.server)
    await rpc.start()
    yield f"{LOOPBACK}:{rpc.port}"
    await rpc.stop()


@asynccontextmanager
async def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["content-length"]))
            exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(content))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer((LOOPBACK, 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}/v1/traces"
        server.shutdown()
