import problem

import steadystep

run = steadystep.Run(*problem.build(), loader_workers=0)
for step in run.train(problem.loss_fn):
    problem.note_step(step.number, rank=0 if run.is_main else 1)
