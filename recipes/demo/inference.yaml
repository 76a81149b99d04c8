# The demo's model, for EncoderClassifier of speechbrain.inference. To make a folder that it loads:
#     lowmem-ckpt export results/demo/1234 release --min-key loss --hparams inference.yaml

# As in hparams.yaml
sample_rate: 16000
n_pitches: 8
n_mels: 40
dnn_blocks: 3
dnn_neurons: 4096

compute_features: !new:speechbrain.lobes.features.Fbank
    sample_rate: !ref <sample_rate>
    n_mels: !ref <n_mels>

# What train.py does between the features and the model.
mean_spectrum: !new:speechbrain.nnet.containers.LengthsCapableSequential
    mean: !new:speechbrain.nnet.pooling.AdaptivePool
        output_size: 1
    norm: !new:torch.nn.LayerNorm
        normalized_shape: !ref <n_mels>
        elementwise_affine: False

encoder: !new:speechbrain.lobes.models.VanillaNN.VanillaNN
    input_shape: [null, null, !ref <n_mels>]
    dnn_blocks: !ref <dnn_blocks>
    dnn_neurons: !ref <dnn_neurons>

classifier: !new:speechbrain.nnet.linear.Linear
    input_size: !ref <dnn_neurons>
    n_neurons: !ref <n_pitches>

label_encoder: !new:speechbrain.dataio.encoder.CategoricalEncoder

modules:
    compute_features: !ref <compute_features>
    mean_var_norm: !ref <mean_spectrum>
    # EncoderClassifier also passes lengths, which the encoder does not take.
    embedding_model: !new:speechbrain.nnet.containers.LengthsCapableSequential
        encoder: !ref <encoder>
    classifier: !ref <classifier>

pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        encoder: !ref <encoder>
        classifier: !ref <classifier>
        label_encoder: !ref <label_encoder>
