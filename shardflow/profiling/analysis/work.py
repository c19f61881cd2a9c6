"""How much work a trace holds, and how fast its matrix products ran. FLOPs need the shapes of the operators."""

import numpy as np

from shardflow.profiling.analysis.intervals import Ints, Spans, holding, sum_by, zeros
from shardflow.profiling.model import MatrixProducts
from shardflow.profiling.trace import Role, Trace

#: The columns of `work_by_step`.
FLOPS, OPERATORS = 0, 1


def work_by_step(trace: Trace, steps: Spans | None) -> Ints:
    """A row for each step, or one for the whole trace. Operators are counted only where they are the computation."""
    count = len(steps.start) if steps else 1
    work = np.zeros((count, 2), np.int64)
    for column, role in ((FLOPS, Role.PRODUCT), (OPERATORS, Role.OPERATOR))[: 1 if trace.has_kernels else 2]:
        for rows in trace.tables[role].blocks():
            step = holding(steps, rows.start) if steps else zeros(rows.size)
            work[:, column] += sum_by(step, rows.detail if column == FLOPS else 1, count)
    return work


def matrix_products(trace: Trace) -> MatrixProducts | None:
    products = trace.tables[Role.PRODUCT].whole()
    time = products.end - products.start
    if trace.has_kernels and products.size:
        products, time = products.only(np.argsort(products.link)), zeros(products.size)
        for kernels in trace.tables[Role.KERNEL].blocks():
            index = np.minimum(np.searchsorted(products.link, kernels.detail), products.size - 1)
            own = (products.link[index] == kernels.detail) & (kernels.detail > 0)
            time += sum_by(np.where(own, index, -1), kernels.end - kernels.start, products.size)
    return products_of(int((time > 0).sum()), sum(products.detail[time > 0].tolist()), int(time.sum()))


def products_of(operators: int, flops: int, time_ns: int) -> MatrixProducts | None:
    return MatrixProducts(operators, flops, time_ns, float(f"{flops / time_ns / 1000:.4g}")) if time_ns else None
