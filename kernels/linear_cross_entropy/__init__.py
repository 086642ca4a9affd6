"""The cross-entropy of `hidden @ weight.T` without storing the logits, built on chunked_linear/.

Notation: N tokens, hidden size D, V classes. z is a logit after the bias, scales and soft cap, E is exp(z - shift), and
G is the gradient with respect to the logits. A "part" is one column of matmul tiles, or one rank's classes. The "head"
is the linear layer, and the "token statistics" are each token's entropy, logsumexp and prediction.

types.py             the inputs, options, saved state and precomputed gradients
extension.py         `HeadCall`, the extension point for other losses
context.py           `HeadContext`, which every pass takes
launchers.py         forward: selects and runs one of the passes below
statistics.py        one matmul: the results without gradients
three_matmuls.py     the results and the gradients of a mean or a sum, in forward
per_token.py         three matmuls with a grad_output for each token
four_matmuls.py      the backward that recomputes the logits
vocab_parallel.py    the three-matmul pass on a weight that is sharded by rows
quantized/           the three-matmul pass with the low-probability classes in 8 bits
epilogues.py         the logits matmul's epilogues for the partial statistics and E
grad_epilogue.py     its epilogue for G
finalize.py          merges the partial statistics into each token's results
token_state.py       the per-token state that backward needs
coefficients.py      combines that state with the grad_outputs
grad_logits.py       converts a stored E into G
chunk_completion.py  finalize.py, grad_logits.py and the reduction in one launch
shard_stats.py       packs the statistics that ranks exchange
scores.py            the log-probabilities of `score_ids`
support.py           normalizes them over `support_ids`
loss_stats.py        the means of the token statistics
"""
