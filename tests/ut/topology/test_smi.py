import json
import subprocess
import sys
import time

import pytest

from hwplugin.errors import BadInputError, InstallationError
from hwplugin.topology.files import MAX_FILE_MIB
from hwplugin.topology.machines import smi
from tests.environment import child_environment

# Bridges join 0 with 2 and 1 with 3, so that the ids are not in the order for ranks.
GPUS = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tPIX\tNV4\tSYS\tNODE\t0-7\t0\t\tN/A
GPU1\tPIX\t X \tSYS\tNV4\tNODE\t0-7\t0\t\tN/A
GPU2\tNV4\tSYS\t X \tNODE\tSYS\t8-15\t1\t\tN/A
GPU3\tSYS\tNV4\tNODE\t X \tSYS\t8-15\t1\t\tN/A
NIC0\tNODE\tNODE\tSYS\tSYS\t X
"""
PEER_ACCESS = "\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n"
NPU_LINKS = """\
       NPU0   NPU1   CPU Affinity
NPU0   X      HCCS   0-11
NPU1   HCCS   X      12-23
"""
NPU_CARDS = """\
| NPU   Name  | Health       | Power(W)  Temp(C)  Hugepages-Usage(page)     |
| Chip        | Bus-Id       | AICore(%) Memory-Usage(MB)  HBM-Usage(MB)    |
| 0     910B4 | OK           | 80.0      30       0 / 0                     |
| 0           | 0000:0A:00.0 | 0         0 / 0             30000/ 32768     |
| 1     910B4 | OK           | 80.0      30       0 / 0                     |
| 0           | 0000:0B:00.0 | 0         0 / 0             2000 / 32768     |
| NPU   Chip  | Process id   | Process name  | Process memory(MB)           |
| 0     0     | 4242         | python        | 28000                        |
"""
PASTES = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "fenced": lambda text: f"My machine:\n```text\n{text}```\nThanks",
    "quoted": lambda text: "> " + text.replace("\n", "\n> "),
    "spaces": lambda text: text.expandtabs(),
    "non-breaking spaces": lambda text: text.expandtabs().replace("  ", " \xa0"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "escape lost": lambda text: text.replace("\x1b", ""),
    "cells glued": lambda text: text.replace("NODE\tSYS", "NODESYS"),
    "srun --label": lambda text: labelled(" 0: ", text),
    "pdsh on two nodes": lambda text: "".join(
        f"node-{node}.lan: {line}\n" for line in text.splitlines() for node in (1, 2)
    ),
    "mpirun": lambda text: labelled("[1,0]<stdout>:", text),
    "peer access first": lambda text: PEER_ACCESS + text,
}


def labelled(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "paste.txt").write_bytes(text.encode())
        return smi.read_fabric(tmp_path / "paste.txt")

    return read_text


@pytest.fixture
def install_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, body):
        (tmp_path / name).write_text(f"#!{sys.executable}\nimport sys, time\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return install


def command(*arguments, stdin="", **settings):
    return subprocess.run(
        [sys.executable, "-c", "from hwplugin.cli import main; main()", "topology", *arguments],
        input=stdin,
        env=child_environment(**settings),
        capture_output=True,
        text=True,
    )


def as_groups(groups):
    return tuple(sorted(map(tuple, groups)))


def test_public_pastes_read_as_their_index_says(shared_planner):
    entries = json.loads((shared_planner / "topology/index.json").read_text())
    assert entries
    for entry in entries:
        fabric = smi.read_fabric(shared_planner / "topology" / entry["file"])
        islands = entry["fast_islands"]
        expected = {
            "islands": None if islands is None else as_groups(islands),
            "numa_groups": as_groups((entry["numa_groups"] or {}).values()),
            "link_kinds": tuple(entry["device_link_kinds"] or ()),
            "nic_count": entry["nic_count"],
            "chip": entry.get("chip"),
            "memory_mib": tuple(entry.get("memory_mib", ())),
        }
        if switches := entry.get("pcie_switch_groups") or entry.get("die_pairs"):
            expected["switch_groups"] = as_groups(switches)
        assert {key: getattr(fabric, key) for key in expected} == expected, entry["file"]
        assert len(fabric.devices) == entry["device_count"], entry["file"]
        assert ("may have more" in str(fabric.warnings)) == ("elided" in entry["hardware"])


def test_a_link_matrix_gives_islands_numa_groups_and_an_order(read):
    fabric = read(GPUS)
    assert fabric.islands == ((0, 2), (1, 3))
    assert fabric.numa_groups == ((0, 1), (2, 3))
    assert fabric.switch_groups == ((0, 1),)
    assert (fabric.nic_count, fabric.device_order()) == (1, (0, 2, 1, 3))


def test_a_chain_of_bridges_is_one_island(read):
    chain = "GPU0 GPU1 GPU2\nGPU0 X SYS NV1\nGPU1 SYS X NV1\nGPU2 NV1 NV1 X"
    assert read(chain).islands == ((0, 1, 2),)


def test_a_single_gpu(read):
    fabric = read("\tGPU0\tCPU Affinity\tNUMA Affinity\nGPU0\t X \t0-3\t0\n")
    assert (fabric.devices, fabric.islands, fabric.numa_groups) == ((0,), (), ((0,),))


@pytest.mark.parametrize("text", [NPU_CARDS + NPU_LINKS, NPU_LINKS + NPU_CARDS])
def test_both_outputs_of_npu_smi_add_up(read, text):
    fabric = read(text)
    assert (fabric.islands, fabric.numa_groups) == (((0, 1),), ((0,), (1,)))
    assert (fabric.chip, fabric.memory_mib, fabric.warnings) == ("910B4", (32768, 32768), ())


def test_a_table_of_cards_that_lost_lines_says_so_or_reads_the_same(read):
    lines = NPU_CARDS.splitlines(keepends=True)
    for end in (4, 6):
        assert "cut off" in read("".join(lines[:end])).warnings[0]
    assert read("".join(lines[2:])) == read(NPU_CARDS)
    assert read("".join(lines[:6]) + NPU_LINKS).warnings == ()


def test_the_tables_of_a_950(read):
    card = "| {} | Ascend950PR | OK | 200.0 40 0 / 0 |\n|  |  | NA | 0 0 / 0 900 / 114688 |\n"
    cards = "| NPU ID | Name | Health |\n" + card.format(0) + card.format(1)
    fabric = read(cards + NPU_LINKS.replace("HCCS", "UB"))
    assert (fabric.chip, fabric.memory_mib) == ("Ascend950PR", (114688, 114688))
    assert fabric.islands == ((0, 1),)


def test_missing_cards_are_warned_of(read):
    assert "0, 5 appear" in read(NPU_CARDS.replace("| 1     910B4", "| 5     910B4")).warnings[0]
    assert "may be missing" in read(NPU_CARDS + "...\n").warnings[0]
    assert "Only the matrix" in read(GPUS + NPU_CARDS).warnings[0]


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("text", [GPUS, NPU_CARDS + NPU_LINKS], ids=["nvidia", "ascend"])
def test_the_way_of_pasting_changes_nothing(read, text, paste):
    assert read(PASTES[paste](text)) == read(text)


def test_a_matrix_cut_anywhere_is_refused_or_reads_the_same(read):
    whole, refused = read(GPUS), 0
    for length in range(len(GPUS)):
        try:
            assert read(GPUS[:length]) == whole
        except BadInputError:
            refused += 1
    assert refused > GPUS.index("GPU3\tSYS")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GPUS[: GPUS.index("GPU2\tNV4")], "rows for 2 of its 4"),
        (GPUS.replace("GPU1\tPIX\t", "GPU1\t"), "X under GPU1"),
        (GPUS + GPUS.replace("NV4", "NV2"), "2 link matrices that differ"),
        (NPU_CARDS[: NPU_CARDS.index("32768") + 2], "NPU 0 has no second row"),
        (NPU_CARDS * 2, "device 0 twice"),
        (NPU_CARDS[NPU_CARDS.index("| 1 ") :], "cut off at the top"),
        (labelled("0: ", GPUS) + labelled("1: ", NPU_LINKS), "prefixes 0 and 1 show unlike"),
        (labelled("Dec 30 12:00:01 node sh ", GPUS), "have a prefix"),
        (labelled("worker-1  | ", NPU_CARDS), "have a prefix"),
        (PEER_ACCESS, "no table of devices"),
        ('{"model_type": "llama"}', "no table of devices"),
        ("\0" * ((MAX_FILE_MIB << 20) + 1), "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_damaged_input_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(BadInputError, match=cause):
        read(text)


@pytest.mark.parametrize("piece", [" ", "\n", "[1", "GPU0 ", "GPU0 | ", "| 1 a", "GPU0 GPU1\n"])
def test_repetitive_input_is_refused_quickly(read, piece):
    start = time.process_time()
    with pytest.raises(BadInputError):
        read(piece * 100_000)
    assert time.process_time() - start < 2


def test_the_live_machine_is_read_through_its_tool(install_tool):
    install_tool("npu-smi", f"print({NPU_LINKS!r} if 'topo' in sys.argv else {NPU_CARDS!r})")
    assert (smi.live_fabric().chip, smi.live_fabric().islands) == ("910B4", ((0, 1),))
    install_tool("npu-smi", f"sys.exit(1) if 'topo' in sys.argv else print({NPU_CARDS!r})")
    assert (smi.live_fabric().chip, smi.live_fabric().islands) == ("910B4", None)


@pytest.mark.parametrize(
    ("body", "cause"), [("sys.exit('No driver')", "No driver"), ("time.sleep(60)", "no answer")]
)
def test_a_broken_tool_is_reported(install_tool, monkeypatch, body, cause):
    monkeypatch.setattr(smi, "TOOL_SECONDS", 2)
    install_tool("nvidia-smi", body)
    with pytest.raises(InstallationError, match=cause):
        smi.live_fabric()


def test_the_command_reads_stdin_and_always_gives_lists():
    report = json.loads(command("-", "--json", stdin=NPU_CARDS).stdout)
    assert (report["device_count"], report["islands"], report["numa_groups"]) == (2, [], [])
    assert "[0,2] [1,3]" in command("-", stdin=GPUS).stdout


def test_the_command_tells_bad_input_from_a_machine_without_accelerators(tmp_path):
    bad, bare = command("-", stdin="hello"), command(PATH=str(tmp_path))
    assert (bad.returncode, bare.returncode) == (2, 1)
    assert "no accelerator" in bare.stderr
    assert "Traceback" not in bad.stderr + bare.stderr
