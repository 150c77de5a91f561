# What each method adds for SmolVLM: a baseline of the first values, and one run for each other
# value. The runs are ranked on the validation split, and only the winner is tested.
# Give your own images with --data.
model: smolvlm
one_at_a_time: true
select_on: valid
data: sample
explain: 0

prompt: [choice, sentence]
views: [full, "full+crops:4"]
hint: [none, default]
prefill: [none, Let me check the textures]
repeats: [1, 5] # One greedy reply, or the votes of five at temperature 1.
shots: [0, 2, all] # With all, the model is fine-tuned.
