"""Tune files for the interpreter, as `hwplugin tune` would leave them."""

import json

from hwplugin.kernels.mla import tune_file
from hwplugin.kernels.mla.candidates import WORKLOADS, candidates
from hwplugin.kernels.mla.tiling import INTERPRETER

NAME = "interpreter"


def last_candidates(card=INTERPRETER):
    """For each workload that has a choice, a tiling that is not the default."""
    choices = {workload: candidates(card, workload) for workload in WORKLOADS}
    return {workload: tilings[-1] for workload, tilings in choices.items() if len(tilings) > 1}


def write(folder, card=INTERPRETER, name=NAME, /, **changes):
    tilings = [tune_file.entry(*item) for item in last_candidates(card).items()]
    path = folder / tune_file.file_name(name)
    path.write_text(json.dumps(tune_file.identity(name, card) | {"tilings": tilings} | changes))
    return path
