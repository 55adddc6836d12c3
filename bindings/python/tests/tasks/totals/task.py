from inspect_ai import task
from inspect_ai.dataset import Sample
from scripted import scripted_task

ADD_UP = "cat more >>numbers; echo $(whoami) $(($(paste -sd+ numbers)))"


@task
def totals():
    """Each sample changes a file of the image, and must not see the other's change."""
    return scripted_task(
        [
            Sample(input=ADD_UP, files={"more": "100\n"}, target="analyst 155"),
            Sample(input=ADD_UP, setup="echo 200 >more", target="analyst 255"),
        ]
    )
