"""Importing this registers `attn_implementation="attnc"` with Hugging Face Transformers."""

import inspect

import transformers
from transformers import masking_utils

from attnc.transformers._attention import attention
from attnc.transformers._mask import Mask
from attnc.transformers._masking import make_mask
from attnc.transformers._options import UNRELATED_OPTIONS

__all__ = ["UNRELATED_OPTIONS", "Mask", "attention", "make_mask"]

if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
    raise ImportError(
        f"attnc can't read the masks of transformers {transformers.__version__}; "
        "run pip install --upgrade 'transformers>=5.27,<6'"
    )

transformers.AttentionInterface.register("attnc", attention)
transformers.AttentionMaskInterface.register("attnc", make_mask)
