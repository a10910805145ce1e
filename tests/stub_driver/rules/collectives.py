"""torch's collectives on the card: NCCL's in `c10d`, and those of `symm_mem`."""

import torch
from torch.distributed import ProcessGroup

from tests.stub_driver.rules.checks import contiguous, require, typed

WORD_BYTES = 4


def _check_pair(output, input):
    typed(input.dtype, output=output)
    contiguous(output=output, input=input)


def alltoall_base_(output, input, process_group, output_split_sizes, input_split_sizes, run):
    _check_pair(output, input)
    ranks = ProcessGroup.unbox(process_group).size()
    for rows, splits in ((len(output), output_split_sizes), (len(input), input_split_sizes)):
        fits = (len(splits), sum(splits)) == (ranks, rows) if splits else rows % ranks == 0
        require(fits, f"{rows} rows do not split among {ranks} ranks")
    return run()


def _allgather_base_(output_tensor, input_tensor, process_group, run):
    _check_pair(output_tensor, input_tensor)
    ranks = ProcessGroup.unbox(process_group).size()
    require(output_tensor.numel() == ranks * input_tensor.numel(), "the sizes must agree")
    return run()


def _check_symmetric(input, reduce_op):
    typed((torch.bfloat16, torch.float32), input=input)
    contiguous(input=input)
    require(reduce_op == "sum", "it can only add")
    require(input.nbytes % WORD_BYTES == 0, "input must fill whole words")


def two_shot_all_reduce_(input, reduce_op):
    _check_symmetric(input, reduce_op)
    return input


def multimem_all_reduce_(input, reduce_op, machine):
    require(machine.has_multicast, "it needs multicast")
    _check_symmetric(input, reduce_op)
    return input
