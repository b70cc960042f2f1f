# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Takes batches apart, and changes their size.

``layout`` knows which fields of a collated batch run over its samples, and so can slice and join it. Where slicing is
not enough, ``collator`` keeps the samples, so that the ``collate_fn`` can group them anew. ``size`` reads and sets the
batch size of a run, in an attribute or in its dataloaders.

"""
