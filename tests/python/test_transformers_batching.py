"""Transformers' continuous batching, against eager attention on each request alone."""

import pytest
import torch
import transformers
from test_transformers import pair, tokens

from attnc import UnsupportedError
from attnc.torch._eager import launcher


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_gives_the_likeliest_tokens(device, kind, monkeypatch):
    ours, eager = pair(kind, device)
    prompts = [tokens(device, 1, n)[0].tolist() for n in (5, 41, 17)]
    launches, launch = [], launcher.Launcher.launch
    monkeypatch.setattr(launcher.Launcher, "launch", lambda *x: launches.append(1) or launch(*x))
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # The longest prompt takes two steps, of which one has other requests' tokens too.
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=32)
    results = ours.generate_batch(prompts, settings, sizes, progress_bar=False)

    assert len(results) == 3 and len(launches) >= 12
    for result in results.values():
        new = result.generated_tokens
        assert result.error is None and len(new) == 6
        ids = torch.tensor([result.prompt_ids + new[:-1]], device=device)
        logits = eager(ids).logits[0, -6:]
        assert (logits.amax(-1) - logits[range(6), new]).max() < 0.02 * logits.std()
    if ours.config._attn_implementation != "attnc":  # as the first releases leave it
        with pytest.raises(UnsupportedError, match="set_attn_implementation"):
            ours(ids)
