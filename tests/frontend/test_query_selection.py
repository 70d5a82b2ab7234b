import pytest

from agla_vllm.frontend.query_selection import select_query

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
ANSWER = {"role": "assistant", "content": "There is a giraffe."}


def make_message(role, *parts):
    content = [part if part is IMAGE else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("text", ["Is there a dog?", "Count the dogs."])
def test_system_message_is_the_query_if_the_user_sends_only_an_image(role, text):
    messages = [{"role": role, "content": text}, make_message("user", IMAGE)]
    assert select_query(messages) == text
    assert select_query([*messages, ANSWER, make_message("user", "continue")]) == text


def test_system_question_takes_precedence_over_a_user_message_that_names_nothing():
    system = make_message("system", "You are an inspector. Is there a crack?")
    assert select_query([system, make_message("user", IMAGE, "Here it is.")]) == "Is there a crack?"
    assert select_query([system, make_message("user", IMAGE, "Any rust?")]) == "Any rust?"


@pytest.mark.parametrize(
    "follow_up",
    [
        "continue",
        "What colour is it?",
        "Are you sure? Answer with the option's letter.",
        "That's wrong. Try again.",
        "Answer in French.",
        "Interesting. What is it used for?",
        "Is it clean?",
        "Describe it.",
        "Great, thanks!",
        "好的",
        "继续。",
        "它是什么颜色的\uff1f",
        "",
    ],
)
def test_follow_up_keeps_the_latest_message_that_names_something(follow_up):
    texts = ["Is there a cat?", "Is there a dog?", follow_up]
    messages = [message for text in texts for message in (make_message("user", text), ANSWER)]
    assert select_query([make_message("user", IMAGE), *messages]) == "Is there a dog?"


@pytest.mark.parametrize(
    "text", ["What colour is the car?", "图片里有勺子吗\uff1f", "And a can?", "Is it on a table?"]
)
def test_new_subject_replaces_the_query(text):
    messages = [make_message("user", IMAGE, "Is there a dog?"), ANSWER, make_message("user", text)]
    assert select_query(messages) == text


@pytest.mark.parametrize(
    "system_prompt",
    ["You are a helpful assistant.", "Be polite to customers. Why? It matters."],
)
def test_system_prompt_does_not_displace_a_request_for_a_description(system_prompt):
    system, text = make_message("system", system_prompt), "Describe this image."
    for turn in (
        [make_message("user", IMAGE, text)],
        [make_message("user", IMAGE), make_message("user", text)],
        [make_message("user", IMAGE, text), ANSWER, make_message("user", "continue")],
    ):
        assert select_query([system, *turn]) == text


def test_persona_is_not_a_query():
    messages = [make_message("system", "You are a helpful assistant."), make_message("user", IMAGE)]
    assert select_query(messages) == ""
    assert select_query([*messages, make_message("user", "What is this?")]) == "What is this?"


def test_text_parts_are_joined_and_other_roles_are_ignored():
    messages = [
        {"role": "user", "content": ["Compare the dog", IMAGE, {"text": "with the cat."}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": "Is there a zebra?"},
    ]
    assert select_query(messages) == "Compare the dog with the cat."
    assert select_query(messages[1:]) == select_query([]) == ""


@pytest.mark.parametrize("text", ["Describe this image.", "What is this?", "What's in the photo?"])
def test_request_for_a_description_replaces_an_earlier_subject(text):
    earlier = [make_message("user", "Write a poem about spoons"), ANSWER]
    assert select_query([*earlier, make_message("user", IMAGE, text)]) == text


@pytest.mark.parametrize("text", ["You are an inspector: is there a spoon?", "Count the spoons."])
def test_system_message_is_the_query_if_the_user_only_presents_the_image(text):
    messages = [make_message("system", text), make_message("user", IMAGE, "Here is the image.")]
    assert select_query(messages) == text
