"""The models of sound and of 3D shapes, and Stable Cascade."""

# ruff: noqa: C408
import torch
from hosting import noise

from .family import TEXT, Family, image, sequence

# fmt: off
AUDIO = dict(embed_dim=128, num_heads=2, depth=2, project_cond_tokens=True)
AUDIO_3 = dict(
    AUDIO, io_channels=256, global_cond_dim=768, global_cond_type="adaLN", timestep_features_type="expo",
    local_add_cond_dim=257, num_memory_tokens=4, norm_type="rms_norm",
    attn_kwargs={"qk_norm": "rms", "differential": True},
)
ACE = dict(
    num_layers=2, inner_dim=256, num_attention_heads=2, attention_head_dim=128, text_embedding_dim=TEXT,
    lyric_encoder_vocab_size=64,
)
ACE_1_5 = dict(
    hidden_size=256, num_heads=2, num_kv_heads=1, intermediate_size=512, num_dit_layers=4, text_hidden_dim=TEXT,
    encoder_hidden_size=256, encoder_num_heads=2, encoder_intermediate_size=256, fsq_dim=256, num_lyric_layers=2,
    num_timbre_layers=1, num_tokenizer_layers=1,
)
HUNYUAN_3D = dict(hidden_size=128, num_heads=2, depth=2, depth_single_blocks=2, context_in_dim=TEXT)
HUNYUAN_3D_2_1 = dict(
    hidden_size=256, num_heads=2, depth=9, num_moe_layers=2, num_experts=4, context_dim=TEXT,
    guidance_cond_proj_dim=None,
)
TRIPO = dict(q_token_length=64, model_channels=128, cond_channels=TEXT, num_blocks=9)
CASCADE_C = dict(
    c_cond=128, c_hidden=[128, 128], nhead=[2, 2], blocks=[[2, 2], [2, 2]], c_clip_text=TEXT, c_clip_text_pooled=TEXT,
)
CASCADE_B = dict(c_cond=128, c_hidden=[32, 64, 128, 128], nhead=[-1, -1, 2, 2], blocks=[[2] * 4] * 2, c_clip=TEXT)
# fmt: on


def pooled_token(_):
    return {"pooled_output": noise(1, 1, TEXT)}


OTHERS = {
    "ACE-Step": Family(
        "ACEStep", ACE, [lambda size: (8, 16, size.width)], lambda _: {"conditioning_lyrics": torch.arange(9)[None]}
    ),
    "ACE-Step 1.5": Family("ACEStep15", ACE_1_5, [sequence(64)], lambda _: {"conditioning_lyrics": noise(1, 9, TEXT)}),
    "Stable Audio": Family("StableAudio", AUDIO, [sequence(64)], text_width=768),
    "Stable Audio 3": Family("StableAudio3", AUDIO_3, [sequence(256)], text_width=768),
    "Hunyuan3D 2": Family("Hunyuan3Dv2 Hunyuan3Dv2mini", HUNYUAN_3D, [sequence(64)]),
    "Hunyuan3D 2.1": Family("Hunyuan3Dv2_1", HUNYUAN_3D_2_1, [sequence(64)]),
    "TripoSplat": Family("TripoSplat", TRIPO, [lambda _: (64, 16), lambda _: (1, 5)]),
    "Stable Cascade C": Family("Stable_Cascade_C", CASCADE_C, [image(16)], pooled_token),
    "Stable Cascade B": Family("Stable_Cascade_B", CASCADE_B, [image(4, 4)], pooled_token),
}
