from support.jobs import finish, start

SCRIPT = """
import sys, torch, steadystep
model = torch.nn.Linear(1, 1)
run = steadystep.Run(model, torch.optim.SGD(model.parameters()), torch.ones(4, 1), global_batch_size=2, steps=3)
list(run.train(lambda model, batch: (model(batch).mean(), float(sys.argv[1]))))
"""


def test_an_accuracy_in_the_place_of_a_count_is_told_once(tmp_path, python):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    texts = [finish(start([*python, script, second], cwd=tmp_path), tmp_path).text for second in ("0.5", "2")]

    assert [text.count("its count is below 1") for text in texts] == [1, 0]
