# How the names that transformers' models have in memory differ from those that save_pretrained writes.
# `--hf auto` uses this for a model without a family. A model type that is in no list keeps its names.
# tests/families/test_model_types.py holds it against the installed transformers.
#
# experts:  what the hub calls each expert's gate, up and down projections, which are fused in memory
# inside:   text within a name in memory, and the hub's text in its place, one after the other
# prefixes: the beginning of a name in memory, and the hub's. The first that fits is used.
covered:
  - model_types:
      [afmoe, beam, cohere2_moe, deepseek_v2, deepseek_v3, deepseek_v32, dots1, flex_olmo, glm4_moe, glm4_moe_lite,
       glm4v_moe, glm_moe_dsa, hunyuan_v1_moe, longcat_flash, mellum, olmoe, qwen2_moe, qwen3_5_moe_text, qwen3_moe,
       qwen3_next, qwen3_omni_moe_text, sarvam_mla, solar_open]
    experts: &projections [gate_proj, up_proj, down_proj]
  - model_types: [ernie4_5_moe]
    experts: *projections
    inside: {.mlp.gate.moe_statics.: .mlp.moe_statics.}
  - model_types: [exaone_moe]
    experts: *projections
    inside: {.mlp.gate.e_score_correction_bias: .mlp.e_score_correction_bias}
  - model_types: [minimax, minimax_m2, mixtral]
    experts: [w1, w3, w2]
    inside: {.mlp.: .block_sparse_moe.}
  - model_types: [phimoe]
    experts: [w1, w3, w2]
    inside: {.mlp.: .block_sparse_moe., .router.weight: .gate.weight}
  - model_types: [granitemoe, granitemoehybrid, granitemoeshared]
    inside:
      _moe.experts.gate_up_proj: _moe.input_linear.weight
      _moe.experts.down_proj: _moe.output_linear.weight
      .router.weight: .router.layer.weight
  - model_types: [aria_text]
    inside: {.experts.gate_up_proj: .experts.fc1.weight, .experts.down_proj: .experts.fc2.weight}
  - model_types: [gpt_neox]
    prefixes: {lm_head.: embed_out.}

  - model_types:
      [aria, audioflamingo3, aya_vision, fuyu, gemma3, glmasr, got_ocr2, internvl, llava, llava_next,
       llava_next_video, llava_onevision, mistral3, mllama, musicflamingo, paligemma, pp_chart2table, qwen2_audio,
       video_llava, vipllava, voxtral, voxtral_realtime]
    prefixes:
      lm_head.: language_model.lm_head.
      model.language_model.: language_model.model.
      model.multi_modal_projector.: multi_modal_projector.
      model.vision_tower.: vision_tower.
      model.image_tower.: image_tower.
      model.video_tower.: video_tower.
      model.audio_tower.: audio_tower.
      model.vision_model.: vision_model.
      model.vision_embed_tokens.: vision_embed_tokens.
      model.image_newline: image_newline
  - model_types: [qwen2_5_vl, qwen2_vl]
    prefixes: {model.visual.: visual., model.language_model.: model.}
  - model_types: [qwen2_5_omni_thinker]
    prefixes: &thinker {model.audio_tower.: audio_tower., model.visual.: visual., model.language_model.: model.}
  - model_types: [qwen3_omni_moe_thinker]
    experts: *projections
    prefixes: *thinker
  - model_types: [qwen3_omni_moe]
    experts: *projections
    prefixes:
      thinker.model.audio_tower.: thinker.audio_tower.
      thinker.model.visual.: thinker.visual.
      thinker.model.language_model.: thinker.model.
  - model_types: [qwen3_vl_moe]

# These are saved as they are held, but the hub has releases whose experts transformers transposes as it loads them.
transposed_on_load: [qwen3_vl_moe]

# transformers converts these by other rules, so `--hf auto` refuses them.
not_covered:
  [altclip, axk1, axk2, bailing_hybrid, beit, cohere_asr, cohere_asr_v2, conditional_detr, cosmos3_edge, cosmos3_omni,
   d_fine, deepseek_ocr2, deepseek_v4, deformable_detr, deit, detr, dinov2, dinov2_with_registers, dinov3_convnext,
   dinov3_vit, dory, dots3_note, dots3_note_audio_encoder, dots3_note_vision_encoder, emu3, ergo, ernie4_5_vl_moe,
   esm, evolla, exaone, flint, gemma4_unified, glm5_next, glm5_next_text, gradium_phonon_tts, granite_speech,
   granite_speech_plus, gte, hrm_text, hunyuan_vl, hy_v3, hy_v4, hy_v4_vl, hy_v4_vl_text, hyperclovax_vision_v2,
   ijepa, inkling2, inkling2_loop, inkling2_loop_text, inkling2_text, inkling_mm_model, jamba, jev,
   jina_embeddings_v3, kimi_k25, kimi_linear, kolibri1, kolibri1_1, laguna, lara_mini, lfm2_moe, lfm3, lfm3_vl_vision,
   liquid_codec, llava_onevision1_5, llava_onevision1_5_vision, lw_detr, maskformer, mimi, mimo_v2_flash,
   minicpm5_moe, minimax_m3_vl, mistral_large4, mistral_large4_text, molmo2, molmo3, nemo_speechlm, nemotron_h,
   nemotron_h_omni, nomic_bert, olmo_hybrid, ovis2_5, paddleocr_vl, param2moe, pi0, pi05, pixio, pp_doclayout_v2,
   pp_doclayout_v3, pp_doclayout_v4, qianfan_ocr, qwen2_5_omni, qwen4_exp_text, qwen4_moe_text, radio, rf_detr,
   rt_detr, rt_detr_v2, sam3_tracker, sam3_tracker_video, sapiens2, sarvam_moe, segformer, step3p5_vision, step3p7,
   swin, t5gemma2_encoder, timesfm2_5, tipsv2, tipsv2_dpt, ultrabert, ultravbert, unlimited_ocr, vibevoice_asr,
   videomae, vit, vit_mae, vit_msn, vivit, yolos]
