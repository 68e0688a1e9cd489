"""Connect servers, and a gateway that refuses what a managed platform's does."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.sessions import HOME
from tests.cluster.standalone import free_port, launch, wait_until
from tests.conftest import QUICK_JVM

_ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def start_server(stack, folder, master, settings=None, **variables):
    """Returns its address. Its executors work under a SPARK_HOME, so it gets one of its own."""
    port, log = free_port(), folder / "server.log"
    for name in ("bin", "jars", "python"):
        (folder / name).symlink_to(HOME / name)
    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.local.dir": folder / "scratch",
        "spark.executor.memory": "512m",
        "spark.executor.extraJavaOptions": QUICK_JVM,
        "spark.sql.shuffle.partitions": 4,
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    } | (settings or {})
    command = [HOME / "bin/spark-submit", "--master", master]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [f"--conf={name}={value}" for name, value in settings.items()]
    launch(stack, [*command, "spark-internal"], log, SPARK_HOME=str(folder), **variables)
    wait_until(lambda: "Spark Connect server started" in log.read_text())
    return f"127.0.0.1:{port}"


@contextlib.contextmanager
def connect(address):
    from pyspark.sql import SparkSession

    session = SparkSession.builder.remote(f"sc://{address}").create()
    try:
        yield session
    finally:
        session.stop()


class Gateway:
    """Passes every call on to a server, but for those that it refuses.

    Attributes:
        refuses: It may hold "cache", and "python" for Python on the server's own machine.
        refused: What it has refused so far.
    """

    def __init__(self, stack, upstream, *refuses):
        import grpc
        from pyspark.sql.connect import proto

        self.refuses, self.refused = set(refuses), set()
        channel = stack.enter_context(grpc.insecure_channel(upstream, _ANY_SIZE))

        def forward(path):
            def handle(requests, context):
                requests = list(requests)
                if path.endswith("/AnalyzePlan"):
                    self._check(proto.AnalyzePlanRequest.FromString(requests[0]), context)
                answers = channel.stream_stream(path)(iter(requests))
                context.add_callback(answers.cancel)
                try:
                    yield from answers
                except grpc.RpcError as error:
                    context.set_trailing_metadata(error.trailing_metadata())
                    context.abort(error.code(), error.details())

            return grpc.stream_stream_rpc_method_handler(handle)

        class Everything(grpc.GenericRpcHandler):
            def service(self, call):
                return forward(call.method)

        server = grpc.server(ThreadPoolExecutor(16), [Everything()], options=_ANY_SIZE)
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(server.stop, 0)

    def _check(self, request, context):
        import grpc

        root = request.schema.plan.root.WhichOneof("rel_type")
        asked = {
            "cache": request.WhichOneof("analyze") in ("persist", "unpersist"),
            "python": root == "common_inline_user_defined_table_function",
        }
        for name in self.refuses:
            if asked[name]:
                self.refused.add(name)
                context.abort(grpc.StatusCode.INTERNAL, f"[NOT_SUPPORTED] No {name} here.")
