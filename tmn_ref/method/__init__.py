"""Triple Memory Networks (Wang et al. 2020), with switches for the paper's baselines.

Read it in this order:

    task.py            figure 2: the three networks, one task, and one training step
    classifier.py      the classifier C (eq. 4 to 6), and the prediction (eq. 10)
    discriminator.py   the critic D and the auxiliary classifier D' (eq. 2, 3)
    generator.py       the generator G: its masks, growth, loss and optimizer (eq. 7 to 9)
    replay.py          S', the real and generated samples that D' and C train on
    consolidation.py   the penalty of eq. 1 and 4, and the importance F in it
    backbones.py       the layers of D and C

The penalties of eq. 1, 4 and 9 are never computed as losses: the optimizers add their gradients.
That arithmetic, and the Fisher's, is in the `*_reference` functions of three operator files,
which are in `kernels/` at the top of the repository, and install as `tmn_ref.kernels`:

    consolidated_update.py   masked_update.py   fisher.py

`config` is a `ResolvedConfig`: every hyperparameter, with the defaults filled in, under the name of
its command-line flag.

    steps, batch                 training steps in a task; batch size of G, D' and C
    critic_steps, critic_batch   steps of D for each of those; its batch size
    lr, generator_lr             learning rates of D' and C, and of G
    critic_weight                D's learning rate divided by `lr`
    decay                        the final fraction of the steps, in which learning rates fall to 0
    momentum                     Adam's β1 for D'
    gradient_penalty             λ_GP in eq. 3
    label_weight, sparsity       λ_G, and the weight of R_M, in eq. 8
    aux_strength                 λ_D' in eq. 1; `classifier_strength` is λ_C in eq. 4
    consolidation                the importance: "ewc", "si" or "none"
    consolidate                  the networks that have the penalty: "aux", "classifier" or "both"
    fisher_samples               the maximum number of samples for each importance estimate
    replay                       the maximum number of generated images over all classes
    generated_share              the fraction of the current task's samples in S' that G generates
    size, channels, latent       an image's side in pixels; its channels; the dimension of z
    width, generator_width       channels of a backbone's first layer; of G's last shared layer
    backend                      which implementation of the kernels runs
    normalise                    whether the dcgan backbone has group normalization
"""
