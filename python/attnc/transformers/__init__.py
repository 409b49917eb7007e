"""Importing this registers `attn_implementation="attnc"` with Hugging Face Transformers."""

import transformers

from attnc._versions import check_version

check_version("transformers", transformers.__version__)

from attnc.transformers._attention import attention
from attnc.transformers._batching import register_batching
from attnc.transformers._mask import Mask
from attnc.transformers._masking import make_mask
from attnc.transformers._models import check_models
from attnc.transformers._options import UNRELATED_OPTIONS
from attnc.transformers._selection import defer_masks

__all__ = ["UNRELATED_OPTIONS", "Mask", "attention", "make_mask"]

transformers.AttentionInterface.register("attnc", attention)
transformers.AttentionMaskInterface.register("attnc", make_mask)
check_models()
defer_masks()
register_batching()
