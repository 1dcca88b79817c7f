"""Two nodes for Ray, made of namespaces. They have a link to each other, and no route to anything else. Needs root.

Ray's own look-ups are turned off as well. Its dashboard asks the clouds' metadata services unless it finds a
ray_bootstrap_config.yaml, and it finds its address through a public DNS address unless it is kept to one node.
"""

import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.harness import LIMIT, SCENARIOS, Run, wait_for

ADDRESSES = {"head": "10.78.0.1", "other": "10.78.0.2"}
MEMORY = 64 << 20  # In kB. Ray's memory monitor reads a /proc/meminfo that the tests write.

# Runs as pid 1 of a node, whose death ends every process there.
# A raylet dies if its agents take over 15 s to name their ports, as on a busy machine. So after 8 s this names an
# unused port for them. Only a runtime_env needs an agent, and the cluster gives that agent its port in advance.
_BOOT = """
set -e
hostname "$1"
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /sys/fs/cgroup
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mount --bind "$2/$1.meminfo" /proc/meminfo
ip link set lo up
touch "$2/$1.ready"
while sleep 2; do
    ps -C raylet -o etimes=,args= -ww | while read -r age command; do
        ((age > 8)) && [[ $command =~ --session_dir=([^ ]+) ]] && session=${BASH_REMATCH[1]} || continue
        [[ $command =~ --node_id=([^ ]+) ]] || continue
        for name in metrics_agent metrics_export dashboard_agent_listen runtime_env_agent; do
            file=$session/${name}_port_${BASH_REMATCH[1]}
            [[ -e $file ]] || { printf 7002 >/run/port && mv /run/port "$file"; } || :
        done
    done
done
"""
# `ray start` refuses a second node while Ray is kept to one. It is allowed here alone, and is told its address.
_START = """
import sys, ray._private.ray_constants as constants, ray._private.services as services, ray.scripts.scripts as scripts
address = sys.argv.pop(1)
constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda *_: address
scripts.main()
"""


class RayLab:
    def __init__(self, directory: Path):
        self.dir = directory
        self._booted, self._pids = [], {}
        (directory / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {h}\n" for h, a in ADDRESSES.items()))
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.environment = {
            "HOME": str(directory),
            "TMPDIR": "/run",
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_worker_niceness": "0",  # On a busy machine, workers would otherwise hardly run.
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(LIMIT),
            "RAY_raylet_start_wait_time_s": str(LIMIT),
            "RAY_agent_register_timeout_ms": str(LIMIT * 1000),
            "RAY_worker_register_timeout_seconds": str(LIMIT),
        }

    def up(self):
        for host in ADDRESSES:
            self.use_memory(host, 0.1)
            unshare = ["unshare", "--net", "--uts", "--mount", "--ipc", "--pid", "--mount-proc", "--kill-child"]
            self._booted.append(subprocess.Popen([*unshare, "bash", "-c", _BOOT, "boot", host, self.dir]))
            wait_for((self.dir / f"{host}.ready").exists, f"{host} to boot")
            self._pids[host] = psutil.Process(self._booted[-1].pid).children()[0].pid
        link = ["ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", str(self._pids["other"])]
        subprocess.run(["nsenter", "--target", str(self._pids["head"]), "--net", *link], check=True)
        for host, address in ADDRESSES.items():
            self.output(host, "sh", "-c", f"ip addr add {address}/24 dev eth0 && ip link set eth0 up")
            assert "default" not in self.output(host, "ip", "route")

    def down(self):
        for pid in self._pids.values():
            psutil.Process(pid).kill()
        for booted in self._booted:
            booted.kill()
            booted.wait()

    def on(self, host, directory="/"):
        """The prefix that runs a command on a node."""
        spaces = ["--net", "--uts", "--mount", "--ipc", "--pid"]
        return ["nsenter", "--target", str(self._pids[host]), *spaces, f"--wdns={directory}"]

    def output(self, host, *command, env=None):
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **self.environment, **(env or {})}
        with open(self.dir / "output", "w+") as file:  # Ray's daemons would keep a pipe open.
            options = {"stdout": file, "stderr": file, "timeout": 2 * LIMIT, "start_new_session": True}
            done = subprocess.run([*self.on(host), *command], env=environment, **options)
            file.seek(0)
            text = file.read()
        assert done.returncode == 0, text
        return text

    def start_ray(self):
        """A cluster that knows nothing of nccl-doctor. Each node has a resource that is named after it."""
        roles = {"head": ["--head", "--include-dashboard=false"], "other": [f"--address={ADDRESSES['head']}:6379"]}
        for host, address in ADDRESSES.items():
            options = [f"--node-ip-address={address}", "--num-cpus=2", "--object-store-memory=100000000"]
            options += ["--disable-usage-stats", f'--resources={{"{host}": 100}}']
            options += ["--runtime-env-agent-port=7001"]
            env = {"PYTHONPATH": str(self.dir / "of-cluster"), "RAY_enable_worker_prestart": "0"}
            self.output(host, sys.executable, "-c", _START, address, "start", *roles[host], *options, env=env)

    def actors(self, kind):
        """The processes of this class's actors, on both nodes."""
        listed = (self.output(host, "ps", "-eo", "args=") for host in ADDRESSES)
        return [line for text in listed for line in text.splitlines() if line.startswith(f"ray::{kind}")]

    def use_memory(self, host, share):
        free = int(MEMORY * (1 - share))
        text = f"MemTotal: {MEMORY:12} kB\nMemFree: {free:12} kB\nMemAvailable: {free:12} kB\n"
        text += "".join(f"{name}: 0 kB\n" for name in ("Buffers", "Cached", "Shmem", "Active", "Inactive"))
        path = self.dir / f"{host}.meminfo"
        with open(path, "r+" if path.exists() else "w") as file:  # It must never be seen empty.
            file.write(text)

    def run(self, directory, script, *arguments, flags=(), cluster=True, env=None):
        """Runs a driver on the head under nccl-doctor. Without `cluster`, the driver starts a Ray of its own."""
        address = f"{ADDRESSES['head']}:6379" if cluster else "local"
        environment = {**self.environment, "RAY_ADDRESS": address, "PYTHONPATH": "", **(env or {})}
        command = [sys.executable, str(SCENARIOS / script), *arguments]
        return Run(directory, command, flags, environment, self.on("head", directory))
