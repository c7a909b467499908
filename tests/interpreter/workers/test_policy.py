"""The policy service, in this process, against stock LeRobot's own `select_action` loop."""

from importlib import import_module

import numpy as np
import pytest

from clapboard.interpreter.workers.server import WorkerError

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

STATE, ENVIRONMENT = "observation.state", "observation.environment_state"
ACT_SIZES = {"dim_model": 16, "dim_feedforward": 16, "n_encoder_layers": 1, "use_vae": False, "chunk_size": 12}
DIFFUSION_SIZES = {"down_dims": (8, 16), "horizon": 8, "num_inference_steps": 2, "diffusion_step_embed_dim": 8}


@pytest.fixture(autouse=True)
def torch():
    pytest.importorskip("lerobot")
    return import_module("torch")


def build_observation(value):
    return {STATE: np.array([value, -value], np.float32), ENVIRONMENT: np.array([value**2], np.float32)}


def save_checkpoint(directory, policy_type, is_relative=False, **settings):
    """Save an untrained policy. Returns a function that steps it as lerobot-rollout does."""
    import torch
    from lerobot import processor
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import factory, utils

    config = factory.make_policy_config(policy_type, device="cpu", **settings)
    config.input_features = {
        STATE: PolicyFeature(FeatureType.STATE, (2,)),
        ENVIRONMENT: PolicyFeature(FeatureType.ENV, (1,)),
    }
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
    levels = {"mean": 1.0, "std": 2.0, "min": -3.0, "max": 5.0}
    statistics = {
        key: {name: torch.full(feature.shape, level) for name, level in levels.items()}
        for key, feature in (config.input_features | config.output_features).items()
    }
    policy = factory.get_policy_class(policy_type)(config).eval()
    preprocessor, postprocessor = factory.make_pre_post_processors(config, dataset_stats=statistics)
    if is_relative:
        relative_step = processor.RelativeActionsProcessorStep(enabled=True)
        preprocessor.steps = [relative_step, *preprocessor.steps]
        postprocessor.steps = [*postprocessor.steps, processor.AbsoluteActionsProcessorStep(True, relative_step)]
    for component in (policy, preprocessor, postprocessor):
        component.save_pretrained(directory)
    processor.bind_relative_anchor(policy, preprocessor)

    def select_action(value):
        batch = utils.prepare_observation_for_inference(build_observation(value), torch.device("cpu"))
        return postprocessor(policy.select_action(preprocessor(batch)))[0].numpy()

    return select_action


def load_service(directory, blank_observation=None):
    service = import_module("clapboard.interpreter.workers.policy").create_service()
    return service, service.load(str(directory), None, blank_observation or build_observation(0))


@pytest.mark.parametrize("is_relative", [False, True])
def test_predict_with_act_returns_whole_chunk_of_stock_actions(tmp_path, is_relative):
    select_action = save_checkpoint(tmp_path, "act", is_relative, n_action_steps=4, **ACT_SIZES)
    service, info = load_service(tmp_path)
    chunk = service.predict([build_observation(2)], "", False)
    assert (len(chunk), info["execution_length"], info["history_offsets"], info["uses_rtc"]) == (12, 4, [0], False)
    assert chunk[:4] == pytest.approx(np.array([select_action(value) for value in (2, 3, 4, 5)]), abs=1e-5)


def test_load_with_temporal_ensembling_predicts_whole_chunk_every_row(tmp_path):
    save_checkpoint(tmp_path, "act", n_action_steps=1, temporal_ensemble_coeff=0.01, **ACT_SIZES)
    _, info = load_service(tmp_path)
    assert (info["chunk_length"], info["execution_length"]) == (12, 1)


@pytest.mark.parametrize("is_relative", [False, True])
def test_predict_with_history_matches_stock_loop_on_consecutive_rows(tmp_path, torch, is_relative):
    settings = {"n_obs_steps": 3, "n_action_steps": 3, "drop_n_last_frames": 0, **DIFFUSION_SIZES}
    select_action = save_checkpoint(tmp_path, "diffusion", is_relative, **settings)
    service, info = load_service(tmp_path)
    for value in (0, 1, 2):
        select_action(value)
    torch.manual_seed(0)
    expected = np.array([select_action(value) for value in (3, 4, 5)])
    torch.manual_seed(0)
    chunk = service.predict([build_observation(value) for value in (1, 2, 3)], "", False)
    assert (len(chunk), info["execution_length"], info["history_offsets"]) == (6, 3, [-2, -1, 0])
    assert chunk[:3] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_relative", [False, True])
def test_predict_with_real_time_chunking_continues_previous_chunk(tmp_path, monkeypatch, torch, is_relative):
    """ACT gets a flow-matching head with LeRobot's guidance, since the stock policies with one need a large model."""
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.rtc.modeling_rtc import RTCProcessor

    def predict_action_chunk(policy, batch, inference_delay, prev_chunk_left_over):
        guidance, actions = RTCProcessor(policy.config.rtc_config), torch.randn(1, 12, 2)
        for time in np.linspace(1, 0.1, 10).tolist():
            actions = actions - 0.1 * guidance.denoise_step(
                actions, prev_chunk_left_over, inference_delay, time, torch.zeros_like
            )
        return actions

    save_checkpoint(tmp_path, "act", is_relative, n_action_steps=4, **ACT_SIZES)
    monkeypatch.setattr(ACTPolicy, "supports_rtc", lambda _: True)
    monkeypatch.setattr(ACTPolicy, "predict_action_chunk", predict_action_chunk)
    torch.manual_seed(0)
    service, info = load_service(tmp_path)
    assert info["uses_rtc"]
    for reset, elapsed_rows, is_continued in [(False, 4, True), (True, 4, False), (False, None, False)]:
        previous = service.predict([build_observation(1)], "", True)
        chunk = service.predict([build_observation(3)], "", reset, elapsed_rows, delay_rows=3)
        assert np.allclose(chunk[:3], previous[4:7], atol=0.05) == is_continued
    assert len(service.predict([build_observation(3)], "", False, elapsed_rows=12, delay_rows=3)) == 12


def test_load_with_missing_feature_names_features(tmp_path):
    save_checkpoint(tmp_path, "act", n_action_steps=4, **ACT_SIZES)
    with pytest.raises(WorkerError, match=f"failed on {STATE}: .*{ENVIRONMENT}"):
        load_service(tmp_path, {STATE: np.zeros(2, np.float32)})


def test_load_with_truncated_weights_fails(tmp_path):
    save_checkpoint(tmp_path, "act", n_action_steps=4, **ACT_SIZES)
    (tmp_path / "model.safetensors").write_bytes(b"\0" * 16)
    with pytest.raises(WorkerError, match="LeRobot cannot load"):
        load_service(tmp_path)
