__set_seed: !apply:torch.manual_seed [1]
number_of_epochs: 3
lr: 0.02
weight_decay: 0.0
keep_settings: []
evaluate_from: null

compute_features: !new:speechbrain.lobes.features.Fbank
    n_mels: 12
normalize: !new:speechbrain.processing.features.InputNormalization
    norm_type: global
embedding_model: !new:own_layers.Embedding
    n_mels: 12
    width: 8
classifier: !new:torch.nn.Linear [8, 3]

modules:
    compute_features: !ref <compute_features>
    normalize: !ref <normalize>
    embedding_model: !ref <embedding_model>
    classifier: !ref <classifier>
model: !new:torch.nn.ModuleList
    - [!ref <embedding_model>, !ref <classifier>]

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    weight_decay: !ref <weight_decay>
epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:lowmem_ckpt.Checkpointer
    checkpoints_dir: results/save
    keep_settings: !ref <keep_settings>
    evaluate_from: !ref <evaluate_from>
    recoverables:
        model: !ref <model>
        normalizer: !ref <normalize>
        counter: !ref <epoch_counter>
