"""The public functions, one file for each family: argument checks, then one call. Import them from `fusedloss`.

Shared by the families:
checks.py               argument checks
labels.py               labels of any dtype as int64 class ids
labeled_batch.py        the checks and the autograd call of every loss over a labeled batch
ranks.py                `group`: consistency checks across ranks, and gathering
dtensors.py             `DTensor` logits as local tensors, and their results as `DTensor`s
small_batch.py          the small-batch path of InfoNCE, SigLIP and the margin softmax
anchor_losses.py        the call of an all-pairs loss, given its per-anchor loss function

The families:
cross_entropy.py        cross-entropy and focal loss on logits
token_stats.py          per-token statistics of logits
head.py                 cross-entropy and token statistics, fused with the LM head
head_checks.py          their argument checks
sharded_head.py         their call with classes sharded over a process group
dtensor_head.py         their call with a `DTensor` weight
support.py              the log-probabilities of `linear_token_stats` over `support_ids`
chunked_head.py         the head with probability targets or a K-dimensional weight
distillation.py         distillation, on logits or fused with both LM heads
elementwise.py          binary cross-entropy, sigmoid focal loss and mean squared error
given_pairs.py          triplet and contrastive losses on matched rows
batch_hard.py           batch-hard triplet loss and its miner
all_pairs.py            batch-all and semi-hard triplet, batch contrastive and supervised contrastive losses
similarity.py           NT-Xent, multi-similarity and circle losses
info_nce.py             InfoNCE
info_nce_directions.py  InfoNCE in sentence-transformers' four directions
sigmoid_contrastive.py  SigLIP
margin_softmax.py       ArcFace and CosFace
"""
