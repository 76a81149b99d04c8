# Name each note of a noisy melody, with a transformer that is sharded over all ranks.

seed: 1234
__set_seed: !apply:speechbrain.utils.seed_everything [!ref <seed>]
output_folder: !ref results/fsdp2/<seed>
save_folder: !ref <output_folder>/save

# Data
sample_rate: 16000
note_seconds: 0.1
notes_per_melody: 8
pitches: [220, 330, 440, 660, 880, 1320, 1760, 2640]
noise_level: 4.0
melodies_per_split:
    train: 512
    valid: 64

# Training
number_of_epochs: 4
ckpt_interval_steps: 8
lr: 0.0003
# On each rank.
batch_size: 8

# Model
n_mels: 40
d_model: 256
num_layers: 4

compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_mels: !ref <n_mels>

layer: !new:torch.nn.TransformerEncoderLayer
    d_model: !ref <d_model>
    nhead: 4
    dim_feedforward: !ref <d_model> * 4
    batch_first: True

encoder: !new:torch.nn.TransformerEncoder
    encoder_layer: !ref <layer>
    num_layers: !ref <num_layers>

model: !new:torch.nn.Sequential
    - !new:torch.nn.Linear [!ref <n_mels>, !ref <d_model>]
    - !ref <encoder>
    - !new:torch.nn.Linear
        in_features: !ref <d_model>
        out_features: !apply:len [!ref <pitches>]

modules:
    compute_features: !ref <compute_features>
    model: !ref <model>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>

epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>

# Nothing here says that the model is sharded, or over how many ranks.
checkpointer: !new:lowmem_ckpt.Checkpointer
    checkpoints_dir: !ref <save_folder>
    recoverables:
        model: !ref <model>
        counter: !ref <epoch_counter>

train_logger: !new:speechbrain.utils.train_logger.FileTrainLogger
    save_file: !ref <output_folder>/train_log.txt
