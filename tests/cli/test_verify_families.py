"""`baton verify --reference` on each family, and the traps of transformers that it avoids."""

import shutil

import pytest
import torch
import transformers

from baton_cli.verify.checks.reference import Reference
from baton_core.errors import StartupError
from tests.cli.test_verify import statuses, verify
from tests.support.checkpoints import random_prompt
from tests.support.odd_checkpoints import edit_weights
from tests.support.oracle import TOLERANCE
from tests.support.random_models import RANDOM_MODELS
from tests.support.served import served


@pytest.mark.release
@pytest.mark.parametrize("family", RANDOM_MODELS)
def test_a_sound_server_passes(family, random_model):
    written = random_model(family, 1)
    flags = {"page_size": 8, "chunked_prefill_size": 32} | written.speculation | written.model.flags
    with served(written.folder, **flags) as mesh:
        ran = verify(mesh, "--json", "--reference", written.twin, "--max-length", 100)
    assert ran.status == 0, ran.out
    passed = {check for check, status in statuses(ran).items() if status == "ok"}
    assert {"decoding", "hand-off", "prefix cache", "reference scores", "reference KL"} <= passed


@pytest.mark.parametrize(
    ("family", "model_class"),
    [("glm", "GlmMoeDsaForCausalLM"), ("kimi_k25", "Kimi_K25ForConditionalGeneration")],
)
@torch.no_grad()
def test_transformers_alone_has_another_eps_in_the_latent_norms(family, model_class, random_model):
    written = random_model(family, 1)
    prompt = random_prompt(10)
    alone = getattr(transformers, model_class).from_pretrained(written.twin, dtype=torch.float32)
    gap = alone(torch.tensor([prompt])).logits[0] - written.judge.logits(prompt)
    assert gap.abs().max() > 10 * TOLERANCE


def test_a_reference_with_a_weight_left_unloaded_is_refused(random_model, tmp_path):
    folder = shutil.copytree(random_model("kimi_k2", 1).twin, tmp_path / "reference")
    edit_weights(folder, lambda stored: stored.pop("model.layers.2.mlp.gate.weight"))
    with pytest.raises(StartupError, match=r"finds no weight for model\.layers\.2\.mlp\.gate"):
        Reference(str(folder))


def test_int4_experts_that_a_text_config_declares_are_no_reference(random_model):
    with pytest.raises(StartupError, match="give its unquantised original"):
        Reference(str(random_model("kimi_k25", 1).folder))
