"""Each `model_type` that is read, with its family."""

from kvreplay.cost.catalogue.configs.families.deepseek import DEEPSEEK_FAMILIES
from kvreplay.cost.catalogue.configs.families.gemma import GEMMA_FAMILIES
from kvreplay.cost.catalogue.configs.families.llama import LLAMA_FAMILIES
from kvreplay.cost.catalogue.configs.families.mamba import MAMBA_FAMILIES
from kvreplay.cost.catalogue.configs.families.mistral import MISTRAL_FAMILIES
from kvreplay.cost.catalogue.configs.families.moe import MOE_FAMILIES
from kvreplay.cost.catalogue.configs.families.qwen import QWEN_FAMILIES

FAMILIES = (
    DEEPSEEK_FAMILIES
    | GEMMA_FAMILIES
    | LLAMA_FAMILIES
    | MAMBA_FAMILIES
    | MISTRAL_FAMILIES
    | MOE_FAMILIES
    | QWEN_FAMILIES
)
