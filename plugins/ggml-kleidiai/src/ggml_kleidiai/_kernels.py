"""The ops that the shim computes. They check here what Arm's library would abort on."""

import math

import ggml_core as gg

from ._native import KernelSet, kernel_address


class PackedMulMat(gg.Kernel):
    """Arm's gemv or gemm, for weights in the layout."""

    def __init__(self, kernels: KernelSet, role: str) -> None:
        self.name = kernels.kernels[role]
        self.address = kernel_address("mul_mat")
        self._kernels = kernels
        self._role = role

    def supports(self, op: gg.Op) -> gg.Support:
        if not (verdict := _takes(op, "mul_mat", self._kernels)):
            return verdict
        one_row = math.prod(op.output.shape[:-1]) == 1
        if one_row != (self._role == "gemv"):
            return gg.Support.no("KleidiAI's gemv is for one row, and its gemm for more")
        return _takes_activations(op, self.name)

    def params(self, op: gg.Op) -> bytes:
        return self._kernels.params(self._role)


class PackedGetRows(gg.Kernel):
    """Our own reader of the layout, which spares tied embeddings a second copy."""

    def __init__(self, kernels: KernelSet) -> None:
        self.name = f"kleidiai_get_rows_{kernels.dtype}"
        self.address = kernel_address("get_rows")
        self._kernels = kernels

    def supports(self, op: gg.Op) -> gg.Support:
        return _takes(op, "get_rows", self._kernels) and gg.Support.yes(self.name)

    def params(self, op: gg.Op) -> bytes:
        return self._kernels.params()


class F16MulMat(gg.Kernel):
    """Arm's gemm for plain F16 matrices, which it packs anew each time it runs."""

    priority = 20

    def __init__(self, kernels: KernelSet) -> None:
        self.name = kernels.kernels["gemm"]
        self.address = kernel_address("mul_mat_f16")
        self._kernels = kernels

    def supports(self, op: gg.Op) -> gg.Support:
        if not (verdict := _takes(op, "mul_mat", self._kernels)):
            return verdict
        rows, length = (1, *op.operands[1].shape)[-2:]
        if rows == 1 or length == 0:
            return gg.Support.no("packing an f16 matrix pays only for several rows of activations")
        return _takes_activations(op, self.name)

    def params(self, op: gg.Op) -> bytes:
        return self._kernels.params()


def _takes(op: gg.Op, name: str, kernels: KernelSet) -> gg.Support:
    if op.name == name and op.operands[0].dtype == kernels.dtype:
        return gg.Support.yes()
    return gg.Support.no(f"KleidiAI has no kernel for this {op.name}")


def _takes_activations(op: gg.Op, kernel: str) -> gg.Support:
    if layout := op.operands[1].slot.layout:
        return gg.Support.no(f"KleidiAI cannot read activations in {layout}")
    return gg.Support.yes(kernel)
