"""Counting shared-memory traffic in a kernel's machine code."""

import pytest

from hwplugin.bench.kernel.machine_code import product_loop, shared_bytes

DUMP = """
        /*0000*/                   LDS R0, [R1] ;                  /* 0x0000000001007984 */
        /*0010*/                   STS [R1], R0 ;
        /*0020*/               @P0 BRA 0x10 ;
        /*0030*/                   LDS.128 R4, [R2] ;
        /*0040*/                   LDSM.16.M88.4 R8, [R3] ;
        /*0050*/                   HMMA.16816.F32.BF16 R12, R8, R4, R12 ;
        /*0060*/              @!P1 BRA 0x40 ;
        /*0070*/               @P2 BRA 0x30 ;
        /*0080*/               @P3 BRA 0xa0 ;
        /*0090*/                   HMMA.16816.F32.BF16 R12, R8, R4, R12 ;
        /*00a0*/                   EXIT ;
"""


def test_the_loop_is_the_innermost_with_a_product():
    assert [line.split()[0] for line in product_loop(DUMP)] == [
        "LDSM.16.M88.4",
        "HMMA.16816.F32.BF16",
        "@!P1",
    ]
    assert product_loop(DUMP.replace("HMMA", "FFMA")) == []


@pytest.mark.parametrize(
    ("instruction", "size"),
    [
        ("LDSM.16.M88.4 R8, [R3]", 512),
        ("LDSM.16.MT88.2 R8, [R3]", 256),
        ("STSM.16.M88 [R3], R8", 128),
        ("LDS R0, [R1]", 128),
        ("LDS.U16 R0, [R1]", 64),
        ("@P0 STS.64 [R1], R2", 256),
        ("LDGSTS.E.BYPASS.128 [R1], [R2.64], P0", 512),
        ("@!PT LDS RZ, [RZ]", 0),
        ("LDG.E.128 R4, [R2.64]", 0),
    ],
)
def test_bytes_that_a_warp_moves(instruction, size):
    assert shared_bytes(instruction) == size
