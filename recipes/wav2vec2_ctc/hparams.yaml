# CTC fine-tuning of wav2vec2, starting from its pretrained CTC head and vocabulary.

seed: 1234
__set_seed: !apply:speechbrain.utils.seed_everything [!ref <seed>]
output_folder: !ref results/wav2vec2_ctc/<seed>
save_folder: !ref <output_folder>/save
wer_file: !ref <output_folder>/wer_test.txt

# A model on huggingface.co, or a local folder. It must have a CTC head.
source: facebook/wav2vec2-base-960h
download_folder: !ref <output_folder>/pretrained

# Data: SpeechBrain manifests, JSON or CSV
train_manifest: !PLACEHOLDER
valid_manifest: !PLACEHOLDER
test_manifest: !ref <valid_manifest>
data_root: .  # Replaces {data_root} and $data_root in audio paths
audio_column: wav
text_column: wrd
segment_unit: samples  # Of start and stop: samples or seconds

# Training
tune: all  # all, head (the encoder is frozen) or lora (it gets adapters)
lora_rank: 8
number_of_epochs: 3
batch_size: 2
lr: 0.00001
ckpt_interval_steps: 500
train_loader:
    batch_size: !ref <batch_size>
    shuffle: True
eval_loader:
    batch_size: 1  # Padding changes this model's output, and with it the WER

# Model
wav2vec2: !new:speechbrain.integrations.huggingface.wav2vec2.Wav2Vec2
    source: !ref <source>
    save_path: !ref <download_folder>
    freeze: !apply:speechbrain.utils.hparams.choice
        value: !ref <tune>
        choices: {all: False, head: True, lora: False}
    freeze_feature_extractor: True

encoder: !apply:pretrained.adapt [!ref <wav2vec2>, !ref <tune>, !ref <lora_rank>]
ctc_head: !apply:pretrained.load_ctc_head [!ref <source>, !ref <download_folder>]
vocabulary: !apply:pretrained.load_vocabulary [!ref <source>, !ref <download_folder>]

modules:
    wav2vec2: !ref <encoder>
    ctc_head: !ref <ctc_head>

model: !new:torch.nn.ModuleDict
    modules: !ref <modules>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>

# As a recoverable of its own, a frozen encoder has a file that checkpoints can share.
recoverables: !apply:speechbrain.utils.hparams.choice
    value: !ref <tune>
    choices:
        all: {model: !ref <model>, counter: !ref <epoch_counter>}
    default:
        encoder: !ref <encoder>
        ctc_head: !ref <ctc_head>
        counter: !ref <epoch_counter>

frozen: copy  # link for `tune: head`, skip for `tune: lora`
background: False
checkpointer: !new:lowmem_ckpt.Checkpointer
    checkpoints_dir: !ref <save_folder>
    recoverables: !ref <recoverables>
    frozen: !ref <frozen>
    background: !ref <background>

error_rate_computer: !name:speechbrain.utils.metric_stats.ErrorRateStats

train_logger: !new:speechbrain.utils.train_logger.FileTrainLogger
    save_file: !ref <output_folder>/train_log.txt
