"""What the tests of tensor parallelism share: models, mpirun, processes and network namespaces."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import hybrids
import latents
import pytest
from checkpoints import write_model
from commands import ENVIRONMENT
from paths import PENSTOCK
from serving import write_tiny_model

OPEN_MPI = shutil.which("mpirun.openmpi")
MPICH = shutil.which("mpirun.mpich")
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI, reason="there is no mpirun.openmpi")

LATENT = latents.GLM5 | {"num_attention_heads": 4, "num_key_value_heads": 4}
LATENT |= {"num_hidden_layers": 2, "index_topk": 512}  # rounding must not change a choice
KINDS = {
    "dense": None,
    "expert": (hybrids, hybrids.QWEN3_MOE),
    "mamba": (hybrids, hybrids.GRANITE),
    "latent": (latents, LATENT),
}


def write_kind(folder, kind):
    """A random model with the tiny model's tokenizer."""
    write_tiny_model(folder)
    if KINDS[kind]:
        module, config = KINDS[kind]
        config = config | {"vocab_size": 265, "eos_token_id": 259}
        write_model(folder, config, module.random_tensors(config))
    return folder


def mpirun(*options, network="127.0.0.0/8"):
    """The start of a command for Open MPI, whose ranks talk by TCP within that network."""
    settings = {"pml": "ob1", "btl": "self,tcp", "osc": "sm", "plm_rsh_agent": "false"}
    settings |= {"btl_tcp_if_include": network, "oob_tcp_if_include": network}
    settings |= {"odls_base_sigkill_timeout": "0"}
    settings |= dict(option.split("=") for option in options if "=" in option)
    command = [OPEN_MPI, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--quiet"]
    command += [word for pair in settings.items() for word in ("--mca", *pair)]
    return command + [option for option in options if "=" not in option]


def run(*command, stdin=b"", **variables):
    return subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        env=ENVIRONMENT | variables,
        timeout=120,
    )


def run_two(first, second, program=PENSTOCK):
    """Two ranks of `generate` under mpirun, each with flags of its own."""
    common = ["generate", "--tp", 2, "-p", "hi", "-n", 2]
    ranks = ["-n", 1, PENSTOCK, *common, *first, ":", "-n", 1, program, *common, *second]
    return run(*mpirun(), *ranks)


# ---- Processes ----


def status_of(pid):
    """The fields of /proc/PID/stat after the name, or None once it has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] == "Z" else fields
    return None


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


def started_rank(root, rank):
    """The process that an mpirun at or below `root` started as that rank."""
    wanted = {f"OMPI_COMM_WORLD_RANK={rank}".encode(), f"PMI_RANK={rank}".encode()}
    for pid in descendants(root):
        if wanted & set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")):
            return pid
    raise AssertionError(f"there is no rank {rank}")


def cpu_seconds(pids):
    ticks = sum(int(field) for pid in pids for field in status_of(pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def assert_all_end(pids):
    deadline = time.monotonic() + 20
    while alive := [pid for pid in pids if status_of(pid)]:
        assert time.monotonic() < deadline, f"{alive} outlive their leader"
        time.sleep(0.01)


# ---- Two machines ----

NETWORK, ADDRESSES = "10.77.0.0/24", ["10.77.0.1", "10.77.0.2"]


@contextlib.contextmanager
def two_machines():
    """Network namespaces with their own host names, joined only to each other. Yields for each the
    start of a command that runs in it."""
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    if not tools or run("unshare", "--net", "--uts", "true").returncode:
        pytest.skip("network namespaces can't be made: it takes root, unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:
        pids = []
        for name in ["first", "second"]:
            command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name}; echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(holder).stdout.readline() == b"\n"
            pids.append(holder.pid)
        machines = [["nsenter", "--net", "--uts", f"--target={pid}"] for pid in pids]
        cable = f"ip link add cable type veth peer name cable netns {pids[1]}".split()
        if (result := run(*machines[0], *cable)).returncode:
            pytest.skip(f"network namespaces can't be joined: {result.stderr.decode()}")
        for machine, address in zip(machines, ADDRESSES, strict=True):
            script = f"ip address add {address}/24 dev cable && ip link set cable up"
            assert run(*machine, "sh", "-c", script + " && ip link set lo up").returncode == 0
        yield machines
