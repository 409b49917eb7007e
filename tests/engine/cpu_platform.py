"""A platform that runs vLLM's GPU wheel on the CPU, with none of its compiled files.

Triton's interpreter runs the kernels with which vLLM prepares a step and samples from it.
"""

import inspect

import torch
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill import registry

_ops = torch.library.Library("_C", "FRAGMENT")
for _schema in "init_cpu_memory_env(int[] a)", "prepack_moe_weight(Tensor a, Tensor b, str c)":
    _ops.impl(_ops.define(f"{_schema} -> ()"), lambda *_: None, "CompositeExplicitAutograd")
for _name in "silu", "gelu", "gelu_tanh":  # layers look these up, though they won't call them
    _ops.define(f"{_name}_and_mul(Tensor(a!) out, Tensor x) -> ()")

_convert = interpreter._implicit_cvt  # which fails on a boolean
interpreter._implicit_cvt = lambda x: _convert(int(x) if isinstance(x, bool) else x)


class UnusedPrefill:
    """Each MLA layer makes one of vLLM's own, which attnc's back end never calls."""

    def __init__(self, **sizes):
        pass


class Platform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would need g++, and take longer than the tests

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps what a GPU would have, and the CPU's own back ends lack."""
        from vllm.v1.sample.ops import topk_topp_sampler as sampler

        sampler.HAS_TRITON = False  # the interpreter can't run that kernel
        if hasattr(sampler, "compiled_random_sample"):  # as in 0.26
            sampler.compiled_random_sample = inspect.unwrap(sampler.compiled_random_sample)
        prefill = registry.MLAPrefillBackendEnum.FLASH_ATTN
        registry.register_mla_prefill_backend(prefill, f"{__name__}.UnusedPrefill")
        fields = [
            (vllm_config.scheduler_config, "enable_chunked_prefill"),
            (vllm_config.scheduler_config, "max_num_batched_tokens"),
            (vllm_config.cache_config, "enable_prefix_caching"),
            (vllm_config.cache_config, "block_size"),
            (vllm_config.compilation_config, "mode"),
            (vllm_config.compilation_config, "backend"),
        ]
        kept = [getattr(*field) for field in fields]
        super().check_and_update_config(vllm_config)
        for field, value in zip(fields, kept, strict=True):
            setattr(*field, value)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU, the back end is asked first."""
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        ):
            raise ValueError(f"the back end declines: {reasons}")
        return f"{backend.__module__}.{backend.__qualname__}"
