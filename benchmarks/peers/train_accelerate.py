import problem
from accelerate import Accelerator

from steadystep.integrations.accelerate import Run

accelerator = Accelerator()
model, optimizer, dataset = problem.build()
model, optimizer = accelerator.prepare(model, optimizer)
run = Run(accelerator, model, optimizer, dataset, loader_workers=0)
for batch in run.batches():
    run.backward(problem.loss_fn(model, batch))
    optimizer.step()
    optimizer.zero_grad()
    problem.note_step(run.step, accelerator.process_index)
