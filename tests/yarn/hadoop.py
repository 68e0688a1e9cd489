"""Hadoop's own servers on loopback: HDFS, a ResourceManager and two NodeManagers."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from xml.sax.saxutils import escape

import psutil

from tests.conftest import QUICK_JVM

JARS = Path(sys.prefix, "hadoop", "jars")  # see targets.mk
NODES = "127.0.0.2", "127.0.0.3"  # Spark tells nodes apart by their addresses
NODE_MB = 12 * 1024  # an executor of conf/yarn.properties, and an application master
LOGGING = """
log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.PatternLayout
log4j.appender.out.layout.ConversionPattern=%d %p %c{1}: %m%n
# What each container uses, once a second.
log4j.logger.org.apache.hadoop.yarn.server.nodemanager.containermanager.monitor.\\
ContainersMonitorImpl.audit=DEBUG
"""
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.2)
    return result


class Hadoop:
    """Its NodeManagers kill a container that outgrows its memory.

    Attributes:
        variables: The environment of a client. Every process of the cluster inherits its
            JAVA_TOOL_OPTIONS, which name this cluster's folder and so tell them from all others.
    """

    def __init__(self, folder):
        self.folder, self._servers = folder, {}
        self._checks_virtual_memory = True
        names = "hdfs", "hdfs web", "clients", "masters", "nodes", "admin", "web", "node"
        with contextlib.ExitStack() as stack:
            free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self._ports = {x: one.getsockname()[1] for x, one in zip(names, free, strict=True)}
        self.uri = f"hdfs://{self._address('hdfs')}"
        java = Path(shutil.which("java") or "/").resolve().parent.parent
        self.variables = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "JAVA_HOME": os.environ.get("JAVA_HOME") or str(java),
            # With a file of hosts, Java asks no name server.
            "JAVA_TOOL_OPTIONS": f"{QUICK_JVM} -XX:+UnlockDiagnosticVMOptions "
            f"-XX:-BytecodeVerificationRemote -Djdk.net.hosts.file={folder / 'hosts'}",
            "HADOOP_CONF_DIR": str(folder / "conf"),
            "SPARK_LOCAL_IP": "127.0.0.1",
        }

    def start(self):
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        (self.folder / "excluded").touch()
        self._configure(self.folder / "conf")
        for pages in ("hdfs", "datanode", "static"):  # which HDFS demands, and its jars lack
            (self.folder / "conf" / "webapps" / pages).mkdir(parents=True)
        formatting = self._java("format", "hdfs.server.namenode.NameNode", "-format")
        self._serve("manager", "yarn.server.resourcemanager.ResourceManager")
        assert formatting.wait(180) == 0, self.log("format")
        self._serve("namenode", "hdfs.server.namenode.NameNode")
        self._serve("datanode", "hdfs.server.datanode.DataNode")
        self.start_nodes(checks_virtual_memory=True)
        self._await(self._has_datanode, "HDFS")

    def start_nodes(self, *, checks_virtual_memory):
        """Start the NodeManagers that have ended, and replace any that checks otherwise."""
        is_changing = checks_virtual_memory != self._checks_virtual_memory
        self._checks_virtual_memory = checks_virtual_memory
        for node in NODES:
            if is_changing or node not in self._servers or self._servers[node].poll() is not None:
                self.kill_node(node)
                self._configure(self.folder / node, node)
                self._serve(node, "yarn.server.nodemanager.NodeManager", node=node)
        self._await(self._has_nodes, "both NodeManagers")

    def stop(self):
        self.kill(lambda variables: True)
        for server in self._servers.values():
            server.wait()
        for bulky in ("dfs", *(f"{node}/local" for node in NODES)):  # the logs stay
            shutil.rmtree(self.folder / bulky, ignore_errors=True)

    def processes(self, matches):
        """Those of this cluster whose environment `matches`. A container leaves its parent."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                is_ours = variables.get("JAVA_TOOL_OPTIONS") == self.variables["JAVA_TOOL_OPTIONS"]
                found += [process] if is_ours and matches(variables) else []
        return found

    def kill(self, matches):
        """Kill until none is left, since one may be starting another."""
        while processes := self.processes(matches):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def container_logs(self, application):
        files = self.folder.glob(f"*/logs/{application}/*/std*")
        return "\n".join(file.read_text(errors="replace") for file in files)

    def ask(self, path, body=None, method=None):
        """Call the ResourceManager's REST interface."""
        return _call(f"http://{self._address('web')}/ws/v1/cluster/{path}", body, method)

    def names(self, path):
        """List a folder of HDFS, by a way that owes nothing to Spark or sparktrain."""
        listed = _call(f"http://{self._address('hdfs web')}/webhdfs/v1{path}?op=LISTSTATUS")
        return [one["pathSuffix"] for one in listed["FileStatuses"]["FileStatus"]]

    def size(self, path):
        url = f"http://{self._address('hdfs web')}/webhdfs/v1{path}?op=GETCONTENTSUMMARY"
        return _call(url)["ContentSummary"]["length"]

    def kill_container(self, container):
        """As `yarn container -signal` does."""
        self.ask(f"containers/{container}/signal/FORCEFUL_SHUTDOWN", method="POST")
        self.await_end_of(container)

    def await_end_of(self, container):
        """PySpark's daemon has a process group of its own, and ends once its JVM has gone."""
        wait_for(lambda: not self.processes_of(container), f"the end of {container}")

    def processes_of(self, prefix):
        """Those of the containers whose id starts so."""
        return self.processes(
            lambda variables: variables.get("CONTAINER_ID", "").startswith(prefix)
        )

    def resize(self, node, megabytes, *, preempt=False):
        """Change what the scheduler may give out on a node, and perhaps take back the excess."""
        size = {"memory": megabytes, "vCores": 16}
        option = {"resource": size, "overCommitTimeout": 0 if preempt else -1}
        self.ask(f"nodes/{node}:{self._ports['node']}/resource", option)

    def kill_node(self, node):
        """The NodeManager dies with all its containers, and nobody is told."""
        self.kill(lambda variables: variables.get("NM_HOST") == node)
        if server := self._servers.pop(node, None):
            server.wait()

    @contextlib.contextmanager
    def decommissioning(self, node):
        """As `yarn rmadmin -refreshNodes -g` does. After the `with`, the node is back."""
        self._exclude(node, "-g", "3600", "-server")
        try:
            yield
        finally:
            self._exclude("")

    def _exclude(self, node, *how):
        (self.folder / "excluded").write_text(node)
        command = self._java("rmadmin", "yarn.client.cli.RMAdminCLI", "-refreshNodes", *how)
        assert command.wait(180) == 0, self.log("rmadmin")

    def _serve(self, name, main, node=None):
        self._servers[name] = self._java(name, main, node=node)

    def _java(self, name, main, *arguments, node=None):
        java = Path(self.variables["JAVA_HOME"], "bin", "java")
        options = "-Xmx384m", "-XX:+UseSerialGC", "--add-opens=java.base/java.lang=ALL-UNNAMED"
        classes = f"{self.folder / (node or 'conf')}:{JARS}/*"
        paths = f"-Djava.io.tmpdir={self.folder}", "-cp", classes
        with (self.folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [java, *options, *paths, f"org.apache.hadoop.{main}", *arguments],
                env=self.variables | ({"SPARK_LOCAL_IP": node, "NM_HOST": node} if node else {}),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _await(self, condition, what):
        def holds():
            for name, server in self._servers.items():
                assert server.poll() is None, f"{name} has ended:\n{self.log(name)[-4000:]}"
            with contextlib.suppress(OSError):  # it doesn't listen yet
                return condition()

        wait_for(holds, what)

    def _has_nodes(self):
        """The manager goes on listing a node that was killed, so only a node's own word counts."""
        return all("Registered with ResourceManager" in self.log(node) for node in NODES)

    def _has_datanode(self):
        bean = "Hadoop:service=NameNode,name=FSNamesystemState"
        beans = _call(f"http://{self._address('hdfs web')}/jmx?qry={bean}")["beans"]
        return any(one["NumLiveDataNodes"] and one["CapacityRemaining"] for one in beans)

    def _address(self, name):
        return f"127.0.0.1:{self._ports[name]}"

    def _configure(self, folder, node=None):
        folder.mkdir(exist_ok=True)
        (folder / "log4j.properties").write_text(LOGGING)
        core = {
            "fs.defaultFS": self.uri,
            "hadoop.tmp.dir": self.folder,
            "hadoop.http.staticuser.user": psutil.Process().username(),
        }
        hdfs = {
            "replication": 1,
            "namenode.http-address": self._address("hdfs web"),
            "namenode.datanode.registration.ip-hostname-check": "false",
            "datanode.hostname": "127.0.0.1",
            **{f"datanode.{x}": "127.0.0.1:0" for x in ("address", "ipc.address", "http.address")},
        }
        scheduler = {
            "root.queues": "default",
            "root.default.capacity": 100,
            "maximum-am-resource-percent": 1,
            "node-locality-delay": 0,
        }
        _write_xml(folder / "core-site.xml", "", core)
        _write_xml(folder / "hdfs-site.xml", "dfs.", hdfs)
        _write_xml(folder / "capacity-scheduler.xml", "yarn.scheduler.capacity.", scheduler)
        _write_xml(folder / "yarn-site.xml", "yarn.", self._yarn_site(node))

    def _yarn_site(self, node):
        site = {
            "resourcemanager.hostname": "127.0.0.1",
            "resourcemanager.address": self._address("clients"),
            "resourcemanager.scheduler.address": self._address("masters"),
            "resourcemanager.resource-tracker.address": self._address("nodes"),
            "resourcemanager.admin.address": self._address("admin"),
            "resourcemanager.webapp.address": self._address("web"),
            "resourcemanager.nodes.exclude-path": self.folder / "excluded",
            "resourcemanager.connect.retry-interval.ms": 500,
            "resourcemanager.nodemanagers.heartbeat-interval-ms": 300,
            # By default Hadoop leaves the limits to control groups, even where it uses none.
            "nodemanager.resource.memory.enforced": "false",
            # Containers get what they ask for, and not the next gigabyte.
            "scheduler.minimum-allocation-mb": 128,
        }
        of_node = {
            "hostname": node,
            "address": f"{node}:{self._ports['node']}",
            "localizer.address": f"{node}:0",
            "webapp.address": f"{node}:0",
            "local-dirs": f"{self.folder}/{node}/local",
            "log-dirs": f"{self.folder}/{node}/logs",
            "resource.memory-mb": NODE_MB,
            "resource.cpu-vcores": 16,
            "vmem-check-enabled": str(self._checks_virtual_memory).lower(),
            "container-monitor.interval-ms": 1000,
            "disk-health-checker.enable": "false",
            # A node checks its disk once all the same, and gives up one that is 90% full.
            "disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
            "env-whitelist": "JAVA_HOME,JAVA_TOOL_OPTIONS,LANG,PATH,SPARK_LOCAL_IP",
        }
        return site | {f"nodemanager.{name}": x for name, x in of_node.items() if node}


def _write_xml(path, prefix, settings):
    entries = (
        f"<property><name>{prefix}{name}</name><value>{escape(str(value))}</value></property>\n"
        for name, value in settings.items()
    )
    path.write_text(f"<configuration>\n{''.join(entries)}</configuration>\n")


def _call(url, body=None, method=None):
    headers = {"Accept": "application/json", "Content-Type": "application/json"}
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), headers, method=method
    )
    with _http.open(request, timeout=60) as answer:
        return json.load(answer) if request.get_method() == "GET" else None
