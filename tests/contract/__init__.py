"""The guarantees that hold for every public loss. Most tests run on each row of `CASES` in tests/support/cases.py.

test_every_loss.py       layouts, dtypes, labels, NaN, modules and argument errors
test_every_loss_gpu.py   synchronization, CUDA graphs, streams and devices
test_class_indices.py    class indices out of range
test_flags.py            boolean options
test_autograd.py         repeated, double and unusual backward calls
test_compile.py          `torch.compile` and compiled autograd
test_wrappers.py         checkpoints, saved-tensor hooks and dispatch modes, with launch replay
test_extreme_values.py   regression cases for overflow, underflow and cancellation
test_reference.py        the eager fallback
test_nn.py               module constructors, copying and pickling
test_stored.py           files that earlier releases saved
test_ranks.py            `group`, on several processes
test_sharded_head.py     the three-matmul passes of a head that is sharded by class
test_vocab_range_head.py that head with `vocab_range`: `torch.compile`, collectives, and ranks that disagree
test_dtensor_head.py     that head as a `DTensor`, with a `DTensor` input
test_replicated_head.py  a `DTensor` head under data parallelism
"""
