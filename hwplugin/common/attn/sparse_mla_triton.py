"""The sparse MLA attention backend on our Triton kernels."""

from typing import ClassVar

from vllm.v1.attention.backend import AttentionCGSupport

from hwplugin.common.attn.mla_triton import TritonKernelLimits
from hwplugin.common.attn.sparse_mla import (
    SparseMetadataBuilder,
    SparseMLAImpl,
    TorchSparseMLABackend,
)
from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.inputs import InputKernels
from hwplugin.kernels.sparse.shapes import SparseKernels
from hwplugin.patch.platform import TRITON_SPARSE_MLA


class TritonSparseMLAImpl(SparseMLAImpl):
    kernels: ClassVar[SparseKernels] = sparse_triton
    input_kernels: ClassVar[InputKernels] = sparse_inputs_triton


class TritonSparseMetadataBuilder(SparseMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH


class TritonSparseMLABackend(TritonKernelLimits, TorchSparseMLABackend):
    registration = TRITON_SPARSE_MLA
    impl_class = TritonSparseMLAImpl
    builder_class = TritonSparseMetadataBuilder
