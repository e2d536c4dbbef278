"""What a checkpoint's config says of its quantisation: which module has which weight format."""

from typing import Annotated

from pydantic import Field

from baton_engine.weights.schemes.awq import AwqScheme
from baton_engine.weights.schemes.base import NO_SCHEME, Scheme
from baton_engine.weights.schemes.block_fp8 import BlockFp8Scheme
from baton_engine.weights.schemes.compressed_tensors import CompressedTensorsScheme
from baton_engine.weights.schemes.gptq import GptqScheme
from baton_engine.weights.schemes.modelopt import ModelOptScheme

AnyScheme = Annotated[
    BlockFp8Scheme | AwqScheme | GptqScheme | CompressedTensorsScheme | ModelOptScheme,
    Field(discriminator="quant_method"),
]

__all__ = ["NO_SCHEME", "AnyScheme", "Scheme"]
