"""Publishing in the quantised form that workers serve, by compressed-tensors' own arithmetic.

`schemes.py` says which weights are quantised, and gives each a recipe (`recipe.py`). A recipe works
on any rectangle of its weight, so tensors (`stream.py`), files (`checkpoint.py`) and a rank's
shards all give the same bytes. Scales come from the weights alone, so a resumed run gives the same
hash. These modules import torch, and are themselves imported only for a publisher that quantises.
"""
