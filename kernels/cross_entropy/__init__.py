"""Cross-entropy, focal loss and token statistics on materialized logits. common/softmax.py has the losses' formulas.

The kernels are memory-bound. Forward reads the logits; backward reads them again and writes the gradient. If a loss's
forward can predict `grad_output` (common/speculative_gradients.py), it writes the gradient while the row is still in
L2, which saves the second read from DRAM.

    launchers.py    the forward and backward launchers: start here
    plan.py         builds a launch's kernel arguments and grid, and allocates the gradient
    tiles.py        chooses tile sizes, and splits long rows into spans
    kernels.py      the three kernels, built from the device functions in the next four files
    rows.py         locates a program's rows, and addresses their columns
    scan.py         runs the online softmax along rows
    gradients.py    computes and stores the rows' gradients
    exchange.py     exchanges softmax states among the programs that share a long row
    token_stats.py  the kernels and launchers for each token's log-probability, entropy, logsumexp and prediction
"""
