# A plain sum, each output scaled channel by channel.
name: layerscale
