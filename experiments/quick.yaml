# A first grid on the embedded images: minutes on a laptop.
model: siglip
shots: [0, 1, 2, 3, 4]
seed: [0, 1, 2]
data: sample
