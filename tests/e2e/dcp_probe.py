"""Runs inside the workers: watches what the MLA layers' matmuls really receive under DCP."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hwplugin.common.parallel.dcp import MATMUL_WEIGHTS


def heads_lie_apart(matrices):
    """Worked out from addresses, with each head's last row taken at its full stride."""
    storage = matrices.untyped_storage()
    span = matrices.shape[1] * matrices.stride(1) * matrices.element_size()
    starts = sorted(head.data_ptr() for head in matrices)
    limits = [*starts[1:], storage.data_ptr() + storage.nbytes()]
    return all(start + span <= limit for start, limit in zip(starts, limits, strict=True))


class MatmulWatch(TorchDispatchMode):
    """Sees operands below every Python wrapper, as the BLAS library would."""

    def __init__(self, layers):
        super().__init__()
        weights = (getattr(layer, name, None) for layer in layers for name in MATMUL_WEIGHTS)
        self.weights = {x.untyped_storage().data_ptr() for x in weights if x is not None}
        self.merged = None
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.bmm.out or operator is torch.ops.aten.bmm.default:
            operand, weight = args
            is_value_side = weight.shape[1] > weight.shape[2]
            if weight.untyped_storage().data_ptr() in self.weights:
                self.seen.append(
                    {
                        "side": "value" if is_value_side else "query",
                        "tokens": operand.shape[1],
                        "apart": heads_lie_apart(operand),
                        "uncopied": self.merged is not None
                        and operand.data_ptr() == self.merged.data_ptr(),
                    }
                )
        return operator(*args, **(kwargs or {}))


class DcpProbe:
    def _dcp_layers(self):
        return [x for x in self.get_model().modules() if getattr(x, "dcp_manager", None)]

    def _builders(self):
        groups = (group for groups in self.model_runner.attn_groups for group in groups)
        return [builder for group in groups for builder in group.metadata_builders]

    def watch_matmuls(self):
        watch = self._watch = MatmulWatch(self._dcp_layers())
        for layer in self._dcp_layers():

            def combine(*args, merge=layer.dcp_manager.combine, **kwargs):
                watch.merged = merge(*args, **kwargs)
                return watch.merged

            layer.dcp_manager.combine = combine
        watch.__enter__()

    def watched_matmuls(self):
        self._watch.__exit__(None, None, None)
        return self._watch.seen

    def decode_short_queries(self, tokens):
        """As speculation does, which sets this threshold to the drafts plus one."""
        self._multi_token_steps = 0
        for builder in self._builders():
            builder.reorder_batch_threshold = int(tokens)

            def build(*args, real=builder.build, **kwargs):
                metadata = real(*args, **kwargs)
                self._multi_token_steps += metadata.num_decode_tokens > metadata.num_decodes
                return metadata

            builder.build = build

    def multi_token_steps(self):
        return self._multi_token_steps
