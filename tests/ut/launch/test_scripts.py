"""Runs the exported scripts with stand-ins, and gives what they start to vLLM's own parser."""

import os
import signal
import subprocess

import psutil
import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hwplugin.errors import BadInputError
from hwplugin.hardware.host import HOST_MAX_CACHE_BYTES
from hwplugin.launch.plan import save_plan
from hwplugin.launch.scripts import Format, script
from tests.e2e.hosts import wait_until
from tests.ut.launch.plans import HWPLUGIN, StandIns, plan_for

HEAD = "127.0.0.1"
SRUN = '#!/bin/bash\nwhile [[ $1 = --* ]]; do shift; done\nexec "$@"\n'
SCONTROL = f"""#!/bin/bash
case "$*" in
*hostnames*) seq -f n%g 0 9 ;;
*) echo "NodeName=${{*: -1}} NodeAddr={HEAD} Port=1"; echo "${{*: -1}}" >asked ;;
esac
"""
# Its cluster is always complete.
RAY = '#!/bin/bash\n[ "$1" != status ] || exec echo "{usage}"\nexec "{stand_in}" "$@"\n'
AWKWARD = (
    "two  words 'single' \"double\" $(touch made) `touch made` $head \\ * ; é",
    "a\nNODE_SCRIPT\n)\"\n#SBATCH --nodes=9\r\ntouch made\x01\x7f'\n",
)
LAYOUTS = {
    "one device": {},
    "PP within a node, side by side": {"order": range(4), "pp": 2},
    "TP across": {"nodes": 4, "order": range(2), "span": 4, "tp": 8, "ep": True},
    "PP across, in two groups": {"nodes": 4, "order": range(2), "span": 2, "tp": 2, "pp": 2},
    "DP across": {"nodes": 2, "order": range(4), "span": 2, "tp": 2, "dp": 4, "ep": True},
    "an engine of DP across": {"nodes": 4, "span": 4, "tp": 2, "dp": 2, "ep": True},
    "EPLB": {"order": range(2), "tp": 2, "ep": True, "eplb": True},
}


@pytest.fixture(scope="module")
def serve_parser():
    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


@pytest.fixture(scope="module")
def parse(serve_parser):
    def parse(call):
        arguments = serve_parser[0].parse_args(call["arguments"])
        ServeSubcommand().validate(arguments)
        return arguments

    return parse


def start(stand_ins, plan, form, node=0, **settings):
    """`form` is a format, or "launch" for what `launch --dry-run` prints."""
    folder = stand_ins.folder
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    slurm = {"SLURM_NODEID": str(node), "SLURM_JOB_NODELIST": "n[0-9]"}
    environment = stand_ins.environment(**{"RAY_AUTH_TOKEN": "t", **slurm, **settings})
    if form == "ray":
        (folder / "front").mkdir()
        usage = " ".join(f"0/{plan.placement().layout.devices}.0 {kind}" for kind in ("GPU", "NPU"))
        (folder / "front/ray").write_text(RAY.format(usage=usage, stand_in=folder / "ray"))
        (folder / "front/ray").chmod(0o755)
        environment["PATH"] = f"{folder / 'front'}:{environment['PATH']}"
    if form != "launch":
        environment.setdefault("STAND_IN", "loading")  # one that ended would fail the script
    options = {"env": environment, "cwd": folder, "text": True, "stderr": subprocess.PIPE}
    if form == "launch":
        save_plan(plan, folder / "plan.json")
        command = f'lines=$("$0" launch plan.json --dry-run --node-rank {node} --head {HEAD})'
        return subprocess.Popen(["bash", "-ec", f'{command}; eval "$lines"', HWPLUGIN], **options)
    (folder / "script").write_text(script(plan, Format(form)))
    return subprocess.Popen(["bash", "script", str(node), HEAD], **options)


def stop_once_started(process, stand_ins, plan, form, node):
    shares = [share for share in plan.placement().shares() if share.node == node]
    count = len(shares) + (form == "ray") * sum(share.node_rank == 0 for share in shares)
    if form != "launch" and shares:
        assert wait_until(lambda: len(stand_ins.calls() + stand_ins.calls("ray")) == count, 60)
        process.terminate()
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def run(stand_ins, plan, form, node=0, **settings):
    stop_once_started(start(stand_ins, plan, form, node, **settings), stand_ins, plan, form, node)
    return stand_ins.calls()


def run_every_node(folder, plan, form):
    nodes = []
    for node in range(plan.nodes):
        (folder / str(node)).mkdir()
        stand_ins = StandIns(folder / str(node))
        nodes.append((stand_ins, start(stand_ins, plan, form, node)))
    for node, (stand_ins, process) in enumerate(nodes):
        stop_once_started(process, stand_ins, plan, form, node)
        yield stand_ins


@pytest.mark.parametrize("form", Format)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_command_passes_vllms_parser(tmp_path, parse, name, form):
    plan = plan_for("--max-model-len", 64, "--api-server-count", 1, **LAYOUTS[name])
    shares = [s for s in plan.placement().shares() if form != "ray" or s.node_rank == 0]
    calls = [call for node in run_every_node(tmp_path, plan, form) for call in node.calls()]
    for share, call in zip(shares, calls, strict=True):
        given, layout = parse(call), plan.layout
        sizes = given.tensor_parallel_size, given.pipeline_parallel_size, given.data_parallel_size
        assert sizes == (layout.tp, layout.pp, layout.dp)
        assert (given.node_rank, given.headless) == (share.node_rank, share.node_rank > 0)
        assert given.nnodes == (1 if form == "ray" else plan.nodes_per_replica)
        assert given.api_server_count == (0 if given.headless else 1)
        assert call["environment"]["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, share.devices))
    if form == "slurm" and plan.nodes_per_replica > 1:
        asked = [(tmp_path / str(share.node) / "asked").read_text() for share in shares]
        assert asked == [f"n{share.head_node}\n" for share in shares]


def test_an_option_is_refused_only_for_what_it_does(serve_parser):
    """A name such as --config-format or -dc must not be taken for an abbreviation."""
    geometry = ("parallel_size", "data_parallel_", "master_", "headless", "grpc")
    others = "model config port uds nnodes node_rank device_ids api_key hf_token enable_eplb "
    others += "enable_expert_parallel enable_elastic_ep distributed_executor_backend"
    for option, action in serve_parser[1]._option_string_actions.items():
        is_ours = action.dest in others.split() or any(part in action.dest for part in geometry)
        if action.dest.endswith("_seconds") or not is_ours:
            plan_for(option)
        elif not (option.startswith(("--no-", "--disable-"))):
            with pytest.raises(BadInputError):
                plan_for(option)


@pytest.mark.parametrize("form", [*Format, "launch"])
@pytest.mark.parametrize("text", AWKWARD, ids=["shell syntax", "control characters"])
def test_awkward_words_stay_text(stand_ins, parse, form, text):
    plan = plan_for(
        f"--served-model-name=-{text}", "--root-path", text, "--revision", "", model=f"-{text}"
    )
    plan = plan.model_copy(update={"device": text})
    [call] = run(stand_ins, plan, form)
    given = parse(call)
    assert (given.model_tag, given.served_model_name) == (f"./-{text}", [f"-{text}"])
    assert (given.root_path, given.revision) == (text, None)
    assert not (stand_ins.folder / "made").exists()
    assert "\n#SBATCH --nodes=9" not in script(plan, Format.SLURM)


@pytest.mark.parametrize("form", ["shell", "launch"])
@pytest.mark.parametrize(
    ("backend", "settings", "expected"),
    [
        (
            "cuda",
            {},
            {
                "CUDA_VISIBLE_DEVICES": "2,0",
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
                "NCCL_SOCKET_IFNAME": "lo",
            },
        ),
        ("cuda", {"NCCL_SOCKET_IFNAME": "ib0"}, {"NCCL_SOCKET_IFNAME": "ib0"}),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "3,2,1,0"}, {"CUDA_VISIBLE_DEVICES": "2,0"}),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, {"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a"}),
        (
            "ascend",
            {},
            {"ASCEND_RT_VISIBLE_DEVICES": "0,2", "HCCL_IF_IP": HEAD, "HCCL_SOCKET_IFNAME": "lo"},
        ),
        ("ascend", {"ASCEND_RT_VISIBLE_DEVICES": "2,5,6"}, {"ASCEND_RT_VISIBLE_DEVICES": "2,5"}),
        ("host", {}, {"CUDA_VISIBLE_DEVICES": None, "NCCL_SOCKET_IFNAME": None}),
    ],
)
def test_each_vendor_gets_its_variables(stand_ins, form, backend, settings, expected):
    plan = plan_for(backend=backend, nodes=2, order=(2, 0), span=2, tp=4)
    [call] = run(stand_ins, plan, form, 1, **settings)
    expected = {"VLLM_HOST_IP": HEAD, "GLOO_SOCKET_IFNAME": "lo", **expected}
    expected["HWPLUGIN_BACKEND"] = backend
    assert {name: call["environment"].get(name) for name in expected} == expected


@pytest.mark.parametrize("form", ["shell", "launch"])
def test_host_replicas_share_the_cores_and_the_cache(stand_ins, parse, form):
    calls = run(stand_ins, plan_for(backend="host", order=range(2)), form)
    assert sum(parse(call).kv_cache_memory_bytes for call in calls) == HOST_MAX_CACHE_BYTES
    threads = sum(int(call["environment"]["OMP_NUM_THREADS"]) for call in calls)
    assert threads <= max(2, len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("form", "node", "settings", "cause"),
    [
        ("shell", 0, {"CUDA_VISIBLE_DEVICES": "5"}, "needs 2 device(s)"),
        ("launch", 0, {"CUDA_VISIBLE_DEVICES": "5"}, "needs 2 device(s)"),
        ("shell", 2, {}, "from 0 to 1"),
        ("launch", 2, {}, "index in the whole cluster: 0 to 1"),
        ("ray", 0, {"RAY_AUTH_TOKEN": ""}, "Set RAY_AUTH_TOKEN"),
    ],
)
def test_a_node_that_cannot_start_says_why(stand_ins, form, node, settings, cause):
    process = start(stand_ins, plan_for(nodes=2, order=range(2)), form, node, **settings)
    assert cause in process.communicate(timeout=60)[1]
    assert (process.returncode, stand_ins.calls()) == (2, [])


def test_an_idle_node_starts_nothing_and_slurm_is_not_asked_for_it(stand_ins):
    plan = plan_for(nodes=3, order=range(2), span=2, tp=4)
    assert run(stand_ins, plan, "shell", 2) == []
    assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:2"} < set(
        script(plan, Format.SLURM).split("\n")
    )


def test_slurm_starts_a_replica_of_hundreds_of_nodes(stand_ins, parse):
    plan = plan_for(nodes=400, order=range(8), span=400, tp=8, dp=400, ep=True)
    assert parse(*run(stand_ins, plan, "slurm", 399)).node_rank == 399


@pytest.mark.parametrize("victim", ["script", "replica"])
def test_a_script_takes_its_processes_along(stand_ins, unused_port, victim):
    process = start(
        stand_ins, plan_for(order=range(2), port=unused_port), "shell", STAND_IN="serving"
    )
    assert wait_until(lambda: len(stand_ins.calls()) == 2, 30)
    pids = [call["pids"][0] for call in stand_ins.calls()]
    os.kill(*((process.pid, signal.SIGTERM) if victim == "script" else (pids[1], signal.SIGKILL)))
    process.communicate(timeout=30)
    assert process.returncode == (0 if victim == "script" else 128 + signal.SIGKILL)
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("form", Format)
def test_a_process_that_ends_by_itself_with_0_fails_the_script(stand_ins, form):
    process = start(stand_ins, plan_for(order=range(2)), form)
    assert wait_until(lambda: len(stand_ins.calls()) == 2, 30)
    os.kill(stand_ins.calls()[0]["pids"][0], signal.SIGTERM)
    last_line = process.communicate(timeout=30)[1].splitlines()[-1]
    assert last_line == "error: vllm serve ended with status 0, though nobody asked it to."
    assert process.returncode == 1


@pytest.mark.usefixtures("plugin_undone_afterwards")
@pytest.mark.parametrize("name", ["TP across", "DP across", "an engine of DP across"])
def test_vllm_infers_the_ranks_that_the_plan_means(tmp_path, parse, tiny_moe, name):
    plan = plan_for("--skip-tokenizer-init", model=tiny_moe, **LAYOUTS[name])
    nodes = run_every_node(tmp_path, plan, "shell")
    for share, node in zip(plan.placement().shares(), nodes, strict=True):
        given = parse(*node.calls())
        given.model = given.model_tag
        engine_arguments = AsyncEngineArgs.from_cli_args(given)
        parallel = engine_arguments.create_engine_config(headless=given.headless).parallel_config
        first = parallel.data_parallel_rank * parallel.world_size
        first += parallel.node_rank_within_dp * parallel.local_world_size
        count = parallel.local_world_size * parallel.data_parallel_size_local
        assert range(first, first + count) == share.ranks
