"""Runs inside the workers: records what our kernels are really asked to do."""

from unittest import mock


class LaunchRecorder:
    """Stands in front of a Triton kernel, and keeps each launch's keyword arguments."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.launches = []

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            self.launches.append(kwargs)
            return self.kernel[grid](*args, **kwargs)

        return launch


class KernelProbe:
    def watch_attention_kernels(self):
        from hwplugin.kernels.mla import decode as mla_decode  # imports Triton
        from hwplugin.kernels.sparse import triton_ops as sparse_triton  # imports Triton

        dense = LaunchRecorder(mla_decode.mla_attention_kernel)
        sparse = LaunchRecorder(sparse_triton.sparse_attention_kernel)
        mla_decode.mla_attention_kernel = dense
        sparse_triton.sparse_attention_kernel = sparse
        self._recorders = {"dense": dense, "sparse": sparse}

    def launched_options(self, *names):
        """For each kernel that ran, the distinct values that its launches had for these options."""
        return {
            family: sorted({tuple(launch[name] for name in names) for launch in recorder.launches})
            for family, recorder in self._recorders.items()
            if recorder.launches
        }

    def watch_scoring(self):
        kernels = self._attention_layers()[0].impl.kernels
        self._scored = []

        def choose_tokens(
            queries, weights, cache, rows, *args, real=kernels.choose_tokens, **kwargs
        ):
            self._scored.append(len(rows))
            return real(queries, weights, cache, rows, *args, **kwargs)

        self._scoring_watch = mock.patch.object(kernels, "choose_tokens", choose_tokens)
        self._scoring_watch.start()

    def scored_rows(self):
        """How many rows each call of an indexer scored on this rank."""
        self._scoring_watch.stop()
        return self._scored
