import pytest

from baton_core.errors import StartupError
from baton_core.layout import Layout
from baton_core.settings import Settings

DP = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}
CP = {"tp_size": 8, "enable_nsa_prefill_context_parallel": True}


@pytest.mark.parametrize(
    ("flags", "prefill", "decode"),
    [
        ({"tp_size": 4, "decode_tp_size": 2}, Layout(4), Layout(2)),
        (DP, Layout(8, dp_size=8), Layout(8, dp_size=8)),
        (CP, Layout(8, cp_size=8), Layout(8)),
        (CP | {"attn_cp_size": 2}, Layout(8, cp_size=2), Layout(8)),
        (CP | DP, Layout(8, cp_size=8), Layout(8, dp_size=8)),
        (CP | {"prefill_workers": 0}, None, Layout(8, cp_size=8)),
        (CP | DP | {"prefill_workers": 0, "dp_size": 2}, None, Layout(8, 2, 4)),
    ],
)
def test_each_role_gets_its_layout(flags, prefill, decode):
    settings = Settings.load(**flags)
    assert settings.layout("decode") == decode
    assert prefill is None or settings.layout("prefill") == prefill


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"dp_size": 2, "tp_size": 2}, "--enable-dp-attention"),
        (DP | {"decode_tp_size": 4}, "--decode-tp-size 4 is not a multiple of --dp-size 8"),
        (CP | {"attn_cp_size": 3}, "--tp-size 8 is not a multiple of --attn-cp-size 3"),
        ({"nnodes": 2, "tp_size": 2}, "--dist-init-addr"),
        ({"nnodes": 2, "tp_size": 3, "dist_init_addr": "a:1"}, "--nnodes 2"),
        ({"dist_init_addr": "nowhere"}, "HOST:PORT"),
        ({"node_rank": 1}, "--nnodes"),
        ({"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4}, "eagle-topk must be 1"),
        ({"speculative_algorithm": "EAGLE3"}, "--speculative-algorithm EAGLE3"),
        ({"speculative_num_steps": 2}, "need --speculative-algorithm"),
        (
            {
                "speculative_algorithm": "eagle",
                "speculative_num_steps": 2,
                "speculative_num_draft_tokens": 8,
            },
            "must be 3",
        ),
        ({"page_size": "big"}, "--page-size big"),
        ({"chunked_prefill_size": 0}, "--chunked-prefill-size 0"),
    ],
)
def test_what_cannot_work_is_refused_by_the_name_of_its_flag(flags, named):
    with pytest.raises(StartupError, match=named):
        settings = Settings.load(**flags)
        for role in settings.roles:
            settings.layout(role)


def test_flags_win_over_variables_and_reach_a_child_unchanged(monkeypatch):
    monkeypatch.setenv("BATON_PAGE_SIZE", "32")
    monkeypatch.setenv("BATON_TP_SIZE", "2")
    settings = Settings.load(tp_size=4, model_path="a 'b' $c", model_loader_extra_config='{"a": 1}')
    assert (settings.page_size, settings.tp_size) == (32, 4)
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load() == settings


def test_sglangs_balancing_flags_turn_counting_on_and_say_that_experts_do_not_move():
    settings = Settings.load(tp_size=2, enable_eplb=True, eplb_rebalance_num_iterations=1000)
    rebalancing, eplb = settings.notices(on_gpu=True)
    assert rebalancing.startswith("--eplb-rebalance-num-iterations has no effect")
    assert "experts do not move" in eplb and "--init-expert-location" in eplb
    assert settings.counts_experts and not Settings.load().counts_experts
    assert Settings.load(enable_expert_distribution_metrics=True).counts_experts


def test_redundant_experts_get_a_notice_only_if_every_worker_has_one_rank():
    [notice] = Settings.load(ep_num_redundant_experts=2).notices(on_gpu=True)
    assert notice.startswith("--ep-num-redundant-experts has no effect")
    assert not Settings.load(ep_num_redundant_experts=2, decode_tp_size=2).notices(on_gpu=True)
