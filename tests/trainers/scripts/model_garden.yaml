runtime:
  distribution_strategy: one_device
task:
  class_names: [O, B-NAME]
  model:
    # The program takes no seed, so nothing may be random: the encoder is loaded, and the head starts at zero.
    head_initializer_range: 0.0
    head_dropout: 0.0
    encoder:
      type: bert
      bert:
        vocab_size: 256
        max_position_embeddings: 64
        num_layers: 1
        num_attention_heads: 2
        hidden_size: 64
        intermediate_size: 128
        dropout_rate: 0.0
        attention_dropout_rate: 0.0
  train_data:
    seq_length: 64
    global_batch_size: 8
    seed: 1
    deterministic: true
    cycle_length: 1
    shuffle_buffer_size: 16
  validation_data:
    seq_length: 64
    global_batch_size: 8
trainer:
  train_steps: 600
  steps_per_loop: 50
  summary_interval: 50
  checkpoint_interval: 100
  validation_interval: 300
  validation_steps: 2
  optimizer_config:
    learning_rate:
      polynomial:
        decay_steps: 600
    warmup:
      polynomial:
        warmup_steps: 10
